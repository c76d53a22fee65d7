#pragma once

#include <optional>
#include <span>

#include "runtime/models/mtp_input.h"
#include "runtime/models/stack.h"

namespace lockstep {

/// Consecutive tokens of a step whose embeddings are given.
struct EmbeddedRun {
  Range rows;
  const std::byte* values = nullptr;  ///< Dense, in the partial type, in device memory.
};
/// Only rank 0 has any: the sum over ranks that completes the embeddings passes them on.
using EmbeddedRuns = std::span<const EmbeddedRun>;

/// One rank's share of a model, before anything is loaded. `spec` outlives it.
struct ModelShard {
  struct Side {
    Side(const ModelSpec& model, const StackSpec& spec, const Shard& shard);

    Stack stack;
    std::optional<WeightSpec> positions;  ///< A learned table.
  };

  /// Throws if the model cannot be shared among so many ranks.
  ModelShard(const ModelSpec& spec, const Shard& shard);

  const ModelSpec& spec;
  std::vector<Side> sides;       ///< The decoder, and any encoder.
  bool embeds;                   ///< It has the first layer.
  bool predicts;                 ///< It has the last.
  VocabularyWeights vocabulary;  ///< Used only if it does either.
  Needs needs;                   ///< With the weights and caches of any drafter on this rank.
  double flops_per_logit_row = 0;
};

/// One rank's share of a model, with room for a step.
class Model {
 public:
  /// Loads the weights, and makes no collective call. A prediction head uses its `target`,
  /// which outlives it.
  Model(RankContext rank, const ModelSpec& spec, const Shard& shard, const WeightLoader& loader,
        const Model* target = nullptr);

  const Needs& needs() const { return shard_.needs; }
  bool embeds() const { return shard_.embeds; }
  bool predicts() const { return shard_.predicts; }
  /// What one stage leaves for the next: arrays with a row for each token, alike on all its ranks.
  std::vector<Rows> passed_on() const;
  /// `Needs::counters` of them, in device memory.
  const std::byte* counters() const { return space_.counters.get(); }
  /// See `Workspace::routes`. Only a stage's first rank has them.
  const std::optional<Activations>& routes() const { return space_.routes; }
  /// Queues the encoder, and leaves what the decoder needs of it in the pool.
  void encode(const StackInput& input, EmbeddedRuns given, const BlockPool& pool) const;
  /// Queues the decoder, and keeps each token's final hidden state.
  void decode(const StackInput& input, EmbeddedRuns given, const BlockPool& pool) const {
    run(0, input, given, pool);
  }
  /// Queues the logits of a `part` of `rows` (device memory), at most `max_logit_rows` long. With
  /// null they are the tokens that `decode` was told to keep.
  Rows logits(const int32_t* rows, Range part) const;
  /// For a prediction head's next `decode`: queues the copy of these `rows` (device memory) of the
  /// final hidden states of `from`, which is itself or its target.
  void take_hidden_states(const Model& from, const int32_t* rows, int count) const {
    mtp_->take_hidden_states(rank_.backend, from.space_.normed.first(0), rows, count);
  }

 private:
  void run(size_t side, const StackInput& input, EmbeddedRuns given, const BlockPool& pool) const;
  void compute_angles(size_t index, const StackInput& input) const;

  RankContext rank_;
  ModelShard shard_;
  Workspace space_;
  Activations picked_;
  std::optional<VocabParallel> vocabulary_;
  std::vector<std::unique_ptr<Matrix>> positions_;  ///< By side.
  std::vector<DeviceVector> frequencies_;
  std::vector<DeviceVector> short_frequencies_;
  const Model* target_;
  std::optional<MtpInput> mtp_;
};

}  // namespace lockstep
