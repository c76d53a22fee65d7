#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/models/model.h"

namespace lockstep {

/// Brings each step's routed experts to the host. All ranks route alike, so one knows them all.
class RouteLog {
 public:
  /// `routes` are the model's. They and the back end outlive it.
  RouteLog(Backend& backend, const Activations& routes, int max_tokens);

  /// After the layers of a step, of which two may be in flight.
  void download(uint64_t step, int tokens);
  /// Once that step has finished. The result lasts until the next call.
  std::span<const uint16_t> read(uint64_t step);

 private:
  struct Copy {
    Buffer choices;
    size_t bytes = 0;
  };

  Backend& backend_;
  Rows routes_;
  std::array<Copy, 2> copies_;
  std::vector<uint16_t> experts_;
};

/// Puts each token's routes in a later stage after those that it has in the `earlier` ones.
void append_routes(std::vector<uint16_t>& earlier, std::span<const uint16_t> later, size_t tokens);

}  // namespace lockstep
