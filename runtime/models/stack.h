#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kvcache/block_pool.h"
#include "runtime/models/model_weights.h"
#include "runtime/models/workspace.h"

namespace lockstep {

/// The tokens that pass through a stack in one step, and where they belong, in device memory.
struct StackInput {
  int count = 0;
  const int32_t* tokens = nullptr;
  const int32_t* previous_tokens = nullptr;
  const int32_t* positions = nullptr;
  /// Each token's own row, plus `count` if `longrope`'s short factors turn it.
  const int32_t* angle_rows = nullptr;
  /// In the pool. An encoder's are where the decoder's cross-attention will look.
  const int64_t* slots = nullptr;
  SequenceBatch batch;
  SequenceBatch cross;  ///< The same queries, over the encoder's keys.
  /// If set, only these tokens get final hidden states, side by side. See `Stack::can_keep`.
  std::optional<std::span<const int32_t>> kept;
};

/// One rank's share of a decoder's or an encoder's layers.
class Stack {
 public:
  /// Loads the weights, and makes no collective call. The specs and `space` outlive it.
  Stack(RankContext rank, const ModelSpec& model, const StackSpec& spec, const WeightLoader& loader,
        const Workspace& space);

  /// From this rank's part of the embeddings, in the workspace's sum, to the final hidden states,
  /// in its normalised stream.
  void forward(const StackInput& input, const BlockPool& pool) const;
  /// Whether `StackInput::kept` may have this many of `count` tokens.
  static bool can_keep(size_t kept, size_t count) { return 2 * kept <= count; }
  /// Turns the encoder's final hidden states into keys and values for cross-attention.
  void store_memory(const StackInput& encoded, const BlockPool& pool) const;

 private:
  struct Join {
    bool adds = true;
    bool replaces = false;
    DeviceVector bias;
    DeviceVector update_weight;
    DeviceVector weight;
    DeviceVector norm_bias;
  };
  struct Block {
    BlockKind kind;
    int layer;
    std::vector<Join> joins;
    ColumnParallel in;
    RowParallel out;
    std::optional<ColumnParallel> memory;
    DeviceVector query_norm;
    DeviceVector key_norm;
    float key_scale = 1;
    float value_scale = 1;
  };

  bool encodes() const { return &spec_ != &model_.decoder; }
  DeviceVector load_norm(const WeightLoader& loader, const std::string& name, int size,
                         float gain = 1) const;
  Join load(const WeightLoader& loader, const JoinWeights& weights) const;
  Block load(const WeightLoader& loader, const BlockWeights& weights) const;

  void prepare_positions(const StackInput& input) const;
  void apply(const Join& join, int count, bool first) const;
  Rows attention(const Block& block, const Rows& projected, const StackInput& input,
                 const BlockPool& pool) const;
  Rows keep(std::span<const int32_t> kept, const Rows& attended) const;
  Rows mlp(const Rows& projected) const;
  ScoreOptions score_options(const Block& block) const;
  CacheView cache_of(const Block& block, const BlockPool& pool) const;

  RankContext rank_;
  const ModelSpec& model_;
  const StackSpec& spec_;
  const Workspace& space_;
  ShardPlan shard_;

  std::unique_ptr<Matrix> positions_;
  int first_position_ = 0;
  std::vector<DeviceVector> frequencies_;
  std::vector<DeviceVector> short_frequencies_;
  DeviceVector alibi_slopes_;
  DeviceVector relative_bias_;
  std::vector<Block> blocks_;
  Join last_;
};

}  // namespace lockstep
