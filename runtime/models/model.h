#pragma once

#include <optional>
#include <span>

#include "runtime/models/stack.h"

namespace lockstep {

/// Consecutive tokens of a step whose embeddings are given.
struct EmbeddedRun {
  Range rows;
  const std::byte* values = nullptr;  ///< Dense, in the partial type, in device memory.
};
/// Only rank 0 has any: the sum over ranks that completes the embeddings passes them on.
using EmbeddedRuns = std::span<const EmbeddedRun>;

/// One rank's share of a model, with room for steps of `max_tokens`.
class Model {
 public:
  /// Loads the weights, and makes no collective call. `spec` outlives it.
  Model(RankContext rank, const ModelSpec& spec, const WeightLoader& loader, int max_tokens);

  /// Queues the encoder, and leaves what the decoder needs of it in the pool.
  void encode(const StackInput& input, EmbeddedRuns given, const BlockPool& pool) const;
  /// Queues the decoder, and keeps each token's final hidden state.
  void decode(const StackInput& input, EmbeddedRuns given, const BlockPool& pool) const;
  /// Queues the logits of a `part` of `rows` (device memory), at most `max_logit_rows` long. With
  /// null they are the tokens that `decode` was told to keep.
  Rows logits(const int32_t* rows, Range part) const;

 private:
  void run(const Stack& stack, const StackInput& input, EmbeddedRuns given,
           const BlockPool& pool) const;

  RankContext rank_;
  Workspace space_;
  Activations picked_;
  VocabParallel vocabulary_;
  Stack decoder_;
  std::optional<Stack> encoder_;
};

}  // namespace lockstep
