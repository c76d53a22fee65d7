#pragma once

// Declares a model's weights, each with the part that one rank keeps. Nothing here loads them.

#include <optional>
#include <string>
#include <vector>

#include "parallel/weights/layers.h"
#include "runtime/models/model_spec.h"

namespace lockstep {

/// One `add_norm` on the residual stream. Every residual layout is a choice of these.
struct JoinWeights {
  bool adds = true;                 ///< There is a sum over ranks to add.
  std::vector<std::string> biases;  ///< Of the projections that made it.
  std::string update_norm;
  std::string norm;
  bool replaces = false;
  float gain = 1;
};

enum class BlockKind { attention, cross_attention, mlp };

/// Reads the normalised stream, and leaves its result in the sum.
struct BlockWeights {
  BlockKind kind = BlockKind::attention;
  int layer = 0;
  std::vector<JoinWeights> joins;  ///< What comes before it.
  WeightSpec in;
  WeightSpec out;
  std::optional<WeightSpec> memory;  ///< Cross-attention's keys and values, from the encoder.
  std::string query_norm;
  std::string key_norm;
  std::string scope;  ///< What its tensors' names start with.
  Summing summing;
};

struct StackWeights {
  std::optional<WeightSpec> positions;
  std::vector<BlockWeights> blocks;
  JoinWeights last;

  /// The elements of the blocks' matrices that each of the stack's tokens passes through.
  uint64_t elements() const;
};

StackWeights declare_stack(const ModelSpec& spec, const StackSpec& stack, const ShardPlan& shard);
VocabularyWeights declare_vocabulary(const ModelSpec& spec, const ShardPlan& shard);

/// What one rank holds in all.
uint64_t weight_bytes(const ModelSpec& spec, int rank, int ranks, WeightFormat format);

/// Lets the tensors overrule the config: their type, their names, and which of them exist.
void reconcile(ModelSpec& spec, const WeightSource& weights);

}  // namespace lockstep
