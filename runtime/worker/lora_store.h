#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "runtime/models/blocks/lora.h"
#include "runtime/models/model.h"
#include "runtime/worker/settings.h"

namespace lockstep {

struct LoraChange {
  int32_t added = 0;    ///< The number of a new adapter, or 0.
  std::string message;  ///< Its `LoraWeights::message`.
  std::vector<int32_t> dropped;
};

/// For rank `rank` of the `ranks` of a stage.
LoraLayout lay_out_loras(const ModelSpec& spec, const Settings& settings, const Backend& backend,
                         int rank, int ranks);

/// One rank's share of every adapter that is loaded, in host memory and ready to copy to a slot.
class LoraStore {
 public:
  struct Adapter {
    Buffer memory;
    size_t bytes = 0;
    std::vector<int> layers;  ///< Those of the layout that it changes.
  };

  LoraStore(Backend& backend, LoraLayout layout) : backend_(backend), layout_(std::move(layout)) {}

  const LoraLayout& layout() const { return layout_; }
  /// All ranks call these two, with no step in flight. Only rank 0's argument counts, and only it
  /// reads files. If one rank cannot take an adapter, none does, and all throw.
  void change(Communicator& host, LoraChange change);
  void load_first(Communicator& host, const ModelSpec& spec, const Settings& settings,
                  const EngineOptions& options);
  /// On rank 0, those of the options. They have the numbers from 1.
  std::span<const LoraInfo> first() const { return first_; }
  const Adapter& at(int32_t number) const { return adapters_.at(number); }

 private:
  void add(int32_t number, std::string_view message);

  Backend& backend_;
  LoraLayout layout_;
  std::map<int32_t, Adapter> adapters_;
  std::vector<LoraInfo> first_;
};

}  // namespace lockstep
