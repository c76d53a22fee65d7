#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/models/blocks/block.h"
#include "runtime/models/model_spec.h"

namespace lockstep {

/// One rank's share of a decoder's or an encoder's blocks, and of the residual stream between them.
class Stack {
 public:
  /// Loads nothing. The specs outlive it.
  Stack(const ModelSpec& model, const StackSpec& spec, const Shard& shard);

  const Needs& needs() const { return needs_; }
  void load(const WeightLoader& loader);

  /// From this rank's part of the embeddings, in the workspace's sum, to the final hidden states,
  /// in its normalised stream. Between a pipeline's stages, the state is that stream and the
  /// residual.
  void forward(const BlockStep& step) const;
  /// Whether `StackInput::kept` may have this many of `count` tokens.
  static bool can_keep(size_t kept, size_t count) { return 2 * kept <= count; }
  /// Gives each block the encoder's final hidden states, from the normalised stream.
  void remember_encoder(const BlockStep& step) const;

 private:
  /// One `add_norm` on the residual stream. Every residual layout is a choice of these.
  struct Join {
    bool adds = true;                 ///< There is a sum over ranks to add.
    std::vector<std::string> biases;  ///< Of the projections that made it.
    std::string update_norm;
    std::string norm;
    bool replaces = false;
    std::string scalar;
    float residual_scale = 1;

    DeviceVector bias;
    DeviceVector update_weight;
    DeviceVector weight;
    DeviceVector norm_bias;
  };
  /// A block with no join before it runs beside the last one, on the same input and sum.
  struct Stage {
    size_t joins_before = 0;  ///< In the whole stack.
    std::unique_ptr<Block> block;
  };

  void add_join(Join& next, const std::string& norm, bool replaces);
  void load(const WeightLoader& loader, Join& join, float gain) const;
  void apply(const BlockStep& step, size_t index, Rows update, Range rows) const;
  bool can_overlap(const BlockStep& step, const Stage& stage) const;
  /// Each half of the tokens is summed over the ranks while the other is multiplied, and both sums
  /// are left unfinished. Any joins from `joined` on are of such sums, and are made here.
  void run_in_halves(const BlockStep& step, const Stage& stage, size_t joined) const;

  const ModelSpec& model_;
  bool decodes_;
  Needs needs_;
  std::vector<Join> joins_;
  std::vector<Stage> stages_;
  Range own_joins_;  ///< A pipeline's stage ends with those before the next one's first block.
  size_t last_whole_ = 0;  ///< After this stage's `mix`, only the tokens that need logits go on.
};

}  // namespace lockstep
