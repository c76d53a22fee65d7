#pragma once

#include <lockstep/request.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/layer_args.h"
#include "kernels/sample_args.h"
#include "kernels/state_kernels.h"
#include "kvcache/cache_groups.h"
#include "kvcache/prefix_index.h"

namespace lockstep {

/// A run of one sequence's positions.
struct ChunkInput {
  std::span<const TokenId> tokens;
  std::span<const float> embeddings;  ///< A row for each of `tokens` that is `kEmbedded`.
  int position = 0;                   ///< Of the first.
  /// By cache group. They may be longer than needed, and have `kNoBlock` behind a window.
  std::span<const BlockTable> tables;
  std::span<const BlockId> state;  ///< Takes the recurrent state after it. If empty, nothing does.
  std::span<const BlockId> state_source;  ///< Has the state before it. If empty, `state` does.
  int encoder_length = 0;
  bool short_rope = false;  ///< Whether `longrope`'s short factors turn it.
  int32_t lora = 0;         ///< The number of its adapter, or 0.
  /// They follow `tokens`, and are left out of the recurrent state.
  std::span<const TokenId> drafts;
};

/// One step, flat and complete: a worker makes no decision, so it cannot drift. The scheduler and
/// a host that owns the block tables both build it with the `add` calls.
struct StepPlan {
  explicit StepPlan(const CacheLayout& layout) : cache(layout), sequences(layout.groups.size()) {}

  CacheLayout cache;
  /// Packed, sequence by sequence. A negative t is what logit row `-1 - t` of the last step
  /// sampled, and `kEmbedded` takes the next row of `embeddings`.
  std::vector<int32_t> tokens;
  /// The same sequences for each cache group, over its tables. Those with one token come first.
  std::vector<std::vector<SequenceSpan>> sequences;
  std::vector<StateSpan> states;    ///< The same again, if the model has a recurrent state.
  std::vector<int32_t> short_rope;  ///< Indices of sequences, as in `ChunkInput`.
  std::vector<int32_t> block_tables;
  std::vector<BlockCopy> copies;    ///< Made before anything else.
  std::vector<int32_t> logit_rows;  ///< Indices into `tokens`.
  std::vector<int32_t> loras;       ///< For each sequence, as in `ChunkInput`.
  /// For a multi-token prediction head, the hidden state that goes with each token: that of a row
  /// of its target's last step, or if all are negative, of logit row `-1 - t` of its own.
  std::vector<int32_t> hidden_rows;
  std::vector<BlockMove> moves;  ///< Made in their order, even before the copies.

  // For an encoder-decoder.
  std::vector<int32_t> encoder_tokens;
  std::vector<SequenceSpan> encoder_sequences;  ///< Whole inputs, in the cross-attention group.
  std::vector<int32_t> encoder_loras;           ///< For each of those.

  // The rest is only for rank 0, and is not sent.
  std::vector<float> embeddings;
  std::vector<float> encoder_embeddings;
  std::vector<SampleRow> samples;  ///< One for each of the leading logit rows.
  std::vector<TokenAdjustment> adjustments;
  std::vector<uint32_t> masks;
  int top_count = 0;  ///< The samples' total.
  /// Some samples depend on the tokens of the step before. See `Scheduler::settle_samples`.
  bool samples_later = false;
  /// Host memory for each logit row after those. It is filled by the time the plan is submitted.
  std::vector<float*> logit_targets;

  /// Returns the row of its first token.
  int add_chunk(const ChunkInput& chunk);
  void add_encoder(std::span<const TokenId> input, std::span<const float> embedded,
                   const BlockTable& table, int32_t lora = 0);
  /// Returns its index in `samples`.
  int add_sample(int row, SampleRow sample);
  /// After every `add_sample`.
  void add_logits(int row, float* target);

  /// Keeps the vectors' memory, so that a steady step allocates nothing.
  void clear();
  void write(std::vector<std::byte>& message) const;
  void read(std::span<const std::byte> message);
};

/// What a step sampled. It points into the worker, and lasts until the next step is submitted.
struct StepResult {
  std::span<const ScoredToken> chosen;  ///< One for each sample.
  std::span<const ScoredToken> top;
  /// If routes are recorded: each token's experts, layer by layer.
  std::span<const uint16_t> routes;

  /// Of a sample whose `top_count` best tokens start at `first_top`.
  PositionLogprobs logprobs(int sample, int first_top, int top_count) const;
};

}  // namespace lockstep
