#pragma once

#include <span>
#include <vector>

#include "runtime/models/model.h"

namespace lockstep {

/// Moves a step's hidden states between a stage's devices and its first rank's host memory.
class Handover {
 public:
  Handover(RankContext rank, const Model& model, int max_tokens);

  /// On the stage's first rank, while no step is in flight: what the next one starts from.
  void set_input(std::span<const std::byte> states);
  /// Queues that for all the stage's ranks. Rows of padding, and a trial's, are zeros.
  void upload(int tokens);
  /// Queues the copy of what the layers have left.
  void download(int tokens);
  /// On the stage's first rank, once the step has finished.
  std::span<const std::byte> output() const { return {output_.get(), output_bytes_}; }

 private:
  RankContext rank_;
  std::vector<Rows> arrays_;
  size_t token_bytes_ = 0;
  std::span<const std::byte> given_;
  Buffer input_;
  Buffer output_;
  size_t output_bytes_ = 0;
};

}  // namespace lockstep
