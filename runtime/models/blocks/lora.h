#pragma once

// How blocks apply a step's LoRA adapters to their linear layers.

#include <map>
#include <span>
#include <string>
#include <vector>

#include "kernels/lora_kernels.h"
#include "runtime/models/blocks/step.h"

namespace lockstep {

/// Which parts of an adapter one rank holds, and in what order.
class LoraLayout {
 public:
  /// A run of a linear layer's outputs that come from one of the model's modules.
  struct Part {
    std::string module;
    int layer = 0;
    Range inputs;             ///< The columns of A.
    std::vector<Range> rows;  ///< Of B, which are stacked.
    Range outputs;
  };
  struct Layer {
    int index = 0;
    Range parts;
    int widest = 0;
  };

  /// With `exact`, the ranks add up the low-rank product of a sharded input on the grid, and then
  /// share out B. Otherwise each takes its own partial product through all of B.
  LoraLayout(std::span<const WeightSpec> adaptable, int rank, int ranks, bool exact);

  const std::vector<Part>& parts() const { return parts_; }
  int layers() const { return layer_count_; }
  int most_parts() const { return most_parts_; }
  bool exact() const { return exact_; }
  /// Of one of the `adaptable` that has segments.
  const Layer& layer_of(const WeightSpec& weight) const;

  /// The bytes of the table that a slot begins with, and of each part's matrices at a rank.
  size_t table_bytes() const;
  static size_t a_bytes(const Part& part, int rank, DType type);
  static size_t b_bytes(const Part& part, int rank, DType type);
  /// Enough for any adapter of at most this rank.
  size_t slot_bytes(int rank, DType type) const;

 private:
  std::vector<Part> parts_;
  /// By the name of the first segment. The role tells apart two layers that are cut from one
  /// module.
  std::map<Role, std::map<std::string, Layer>> layers_;
  int layer_count_ = 0;
  int most_parts_ = 0;
  bool exact_;
};

/// The adapters of the tokens that pass through a stack in one step.
struct LoraBatch {
  const LoraLayout* layout = nullptr;
  /// By layer: whether any of them changes it. It is the same on every rank that has the layer.
  std::span<const char> changed;
  LoraArgs args;  ///< All that is the same for each layer, with memory for `low`.
  /// In place of those in `args`, once only `StackInput::kept` go on. The pointer is to the device.
  std::span<const LoraTile> kept_tiles;
};

/// `Linear::apply` and `Linear::apply_partial`, with each token's adapter. The rows are all of the
/// step's tokens, or else the kept ones.
Rows apply_adapted(const BlockStep& step, const Linear& linear, const Rows& in,
                   const Activations& space);
void apply_adapted(const BlockStep& step, const Linear& linear, const Rows& in, const Rows& out);
void apply_partial_adapted(const BlockStep& step, const Linear& linear, const Rows& in,
                           const Rows& sum, bool accumulates);

}  // namespace lockstep
