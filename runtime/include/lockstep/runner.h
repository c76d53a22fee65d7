#pragma once

#include <lockstep/error.h>
#include <lockstep/export.h>
#include <lockstep/model_info.h>
#include <lockstep/options.h>
#include <lockstep/request.h>
#include <lockstep/tokenizer.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

namespace lockstep {

/// A run of one sequence's positions, as token ids or as embeddings.
struct Input {
  std::vector<TokenId> tokens;
  std::vector<float> embeddings;  ///< `ModelInfo::hidden_size` floats for each position.
  /// Empty, or one for each position, with 0 for padding on the left or right. Padding is never
  /// read, and takes neither a position nor a slot.
  std::vector<uint8_t> mask;
};

/// How to choose the token that follows a chunk.
struct Draw {
  /// Of these, the ones that shape a single choice count: temperature, `top_k`, `top_p`, `min_p`,
  /// `seed`, `logit_bias`, `allowed_token_ids`, `bad_words`, `logprobs` and the penalties. When to
  /// stop, or to stop reasoning, is up to the host.
  SamplingParams sampling;
  int choice = 0;  ///< Draws depend on the seed, this, and the position.
  /// The sequence so far. Only the penalties and the rules on tokens read these two.
  std::vector<TokenId> prompt;
  std::vector<TokenId> generated;
};

/// One sequence's part of a step: a piece of its prompt, or its latest token.
struct Chunk {
  Input input;
  int position = 0;  ///< How many of the sequence's positions are in the cache already.
  /// Position p lives in `blocks[p / block_size]`. A block behind the sliding window may be -1.
  std::vector<int32_t> blocks;

  /// For an encoder-decoder: the table and the unpadded length that `encode` was given.
  std::vector<int32_t> cross_blocks;
  int encoder_length = 0;

  /// Which of `input`'s positions need logits, padding counted. -1 is the last that is not padding.
  std::vector<int> logits_at;
  std::optional<Draw> draw;

  /// For a model with a `ModelInfo::short_context`: the sequence's whole length so far, if it goes
  /// on after this chunk. One that outgrows that context is computed again from position 0.
  int sequence_length = 0;
};

struct ChunkResult {
  std::vector<float> logits;  ///< `ModelInfo::vocab_size` floats for each of `logits_at`.
  /// With a `Draw`, unless the logits were NaN or infinite.
  std::optional<TokenId> token;
  std::optional<PositionLogprobs> logprobs;  ///< That token's, if the draw asked.
};

struct EncoderInput {
  Input input;
  std::vector<int32_t> cross_blocks;  ///< Where its keys and values go, in the same pool.
};

struct BlockPair {
  int32_t from = 0;
  int32_t to = 0;
};

/// Runs a model for a host that does its own scheduling, and owns the block tables. Block ids run
/// from 0 to `info().num_blocks - 1`. Every process of the job constructs it; then rank 0 makes the
/// calls below, and the others call `follow`. Calls from several threads take turns.
///
/// Each call checks all of its input first, and throws `Error` before anything is written.
class LOCKSTEP_API Runner {
 public:
  /// Loads the model. If any rank fails, all throw the same `Error`.
  explicit Runner(const EngineOptions& options);
  /// Lets the other ranks go.
  ~Runner();
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;

  /// On ranks other than 0: computes until rank 0 destroys its runner.
  void follow();

  const ModelInfo& info() const;
  /// Null with `skip_tokenizer_init`, and on ranks other than 0.
  std::shared_ptr<const Tokenizer> tokenizer() const;

  /// One step, with a result for each chunk. Prefill chunks and decodes may be mixed, up to
  /// `max_num_seqs` chunks and `max_num_batched_tokens` positions.
  std::vector<ChunkResult> run(std::span<const Chunk> chunks);
  /// Runs an encoder-decoder's encoder on whole inputs, and fills their cross-attention blocks.
  void encode(std::span<const EncoderInput> inputs);
  /// Copies whole blocks on every rank, as when two sequences part ways in a shared block.
  void copy_blocks(std::span<const BlockPair> copies);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace lockstep
