#pragma once

// The arguments of sampling. Every pointer is to device memory.

#include <cstdint>

namespace lockstep {

/// What a request's history and settings say about one token. A row names a token at most once.
struct TokenAdjustment {
  int32_t token = 0;
  int32_t generated = 0;  ///< How often it is in the output so far.
  int32_t in_prompt = 0;
  float bias = 0;  ///< Minus infinity forbids it.
};

/// How to choose a token from one row of logits, in this order:
///  1. Forbid the tokens that its mask leaves out, and add each bias.
///  2. For a token in the prompt or output, divide a positive logit by `repetition_penalty` and
///     multiply a negative one. Subtract `frequency_penalty * generated`, and `presence_penalty` if
///     it was generated at all.
///  3. At temperature 0 take the largest, the lowest id among equals. Otherwise divide by it.
///  4. Keep tokens at least `min_p` times as likely as the best; of those the `top_k` best; of
///     those the fewest best whose share reaches `top_p`. Tokens equal to the last one kept stay.
///  5. Add its Gumbel noise (see `NoiseGroup`) to each kept token, and take the largest.
struct SampleRow {
  uint64_t noise = 0;  ///< Each token's noise is a function of this and of its id alone.
  float temperature = 0;
  float min_p = 0;
  int32_t top_k = 0;  ///< 0 keeps all.
  float top_p = 1;
  float repetition_penalty = 1;
  float frequency_penalty = 0;
  float presence_penalty = 0;
  int32_t first_adjustment = 0;
  int32_t adjustment_count = 0;
  /// If not negative, `previous_tokens[pending]` was generated once more than the adjustments say.
  int32_t pending = -1;
  /// If not negative, this token is scored and none is chosen.
  int32_t forced_token = -1;
  /// How many best tokens to list, at most the vocabulary. -1 skips log-probabilities altogether.
  int32_t top_count = -1;
  int32_t first_top = 0;  ///< Where they go in `SampleArgs::top`.
  /// If not negative, where its mask starts in `SampleArgs::masks`. Bit `t % 32` of word `t / 32`
  /// allows token t.
  int32_t first_mask = -1;
  /// Unless 0, tokens are scored by what steps 1 to 4 leave of the logits, and those that are out
  /// get minus infinity. Order and rank are those after step 2, which is all that there is at
  /// temperature 0. A forced token leaves only itself.
  int32_t processed = 0;
  int32_t unused = 0;  ///< Rows travel as bytes, so they have no padding.
};

/// A log-probability is the model's own, before any of the steps above, unless `processed` is set.
struct ScoredToken {
  int32_t token = 0;
  float logprob = 0;
  int32_t rank = 0;  ///< 1 + the number of tokens with a larger logit.
};

/// What a row gives if a logit is NaN or plus infinity, or if no token is left to choose.
inline constexpr int32_t kNoToken = -1;

struct SampleArgs {
  float* logits = nullptr;  ///< [count, vocabulary], `stride` apart. Overwritten.
  int64_t stride = 0;
  int count = 0;
  int vocabulary = 0;
  const SampleRow* rows = nullptr;
  const TokenAdjustment* adjustments = nullptr;
  const uint32_t* masks = nullptr;
  const int32_t* previous_tokens = nullptr;
  int32_t* tokens = nullptr;      ///< Out, one a row.
  ScoredToken* chosen = nullptr;  ///< Out, one a row. Only `token` is set when `top_count` is -1.
  ScoredToken* top = nullptr;     ///< Out, best first, the lowest id among equals.
};

}  // namespace lockstep
