#pragma once

// What latent attention and its sparse indexer need beside `Backend::attend`. Rows are in the
// activation type unless a comment says otherwise, and every pointer is to device memory.

#include "kernels/backend.h"

namespace lockstep {

/// The indexer's limits, which let a GPU's block hold a token's queries.
inline constexpr int kMostIndexHeads = 64;
inline constexpr int kLargestIndexHead = 128;

/// The same columns of each head of each token. `rows` are those of head 0.
struct HeadRows {
  Rows rows;
  int head_stride = 0;
};

/// Copies heads, and on the way may normalise their first elements, and then turn some.
struct PrepareHeadsArgs {
  HeadRows in;
  int heads = 1;

  int normed = 0;  ///< How many elements.
  const float* weight = nullptr;
  const float* bias = nullptr;  ///< With it the norm is LayerNorm, and not RMSNorm.
  float epsilon = 0;

  Rows angles;  ///< From `rotary_angles`. There may be no pairs.
  int first_turned = 0;
  /// From `first_turned`, pair n is the elements (2n, 2n + 1), and not (n, n + pairs).
  bool adjacent = false;

  HeadRows out;  ///< Apart from `in`.
  /// With these, the one head goes to the keys of `cache`, which is not packed, in place of `out`.
  /// A negative slot is skipped.
  const int64_t* slots = nullptr;
  CacheView cache;
};

/// Multiplies each head by a matrix of its own.
struct MultiplyHeadsArgs {
  HeadRows in;
  int heads = 0;
  const void* weights = nullptr;  ///< Dense [heads, inputs, outputs].
  DType weight_type = DType::float32;
  HeadRows out;
};

/// For each token, chooses the `limit` keys up to its own with the largest sum over heads of
/// `weight * relu(query . key)`. Ties go to the lower position.
///
/// The choice is a batch for `Backend::attend` in which each token is a sequence, and each slot of
/// the cache a block: see `chosen_batch` and `by_slot`.
struct ChooseKeysArgs {
  Rows queries;     ///< [tokens, heads * head_dim]
  Rows weights;     ///< float32, [tokens, heads]
  CacheView cache;  ///< Of one head of keys, and not packed.
  SequenceBatch batch;
  int limit = 0;
  /// Scratch memory for at least `batch.max_key_len` scores. Tokens take turns in it.
  float* scores = nullptr;
  int64_t score_room = 0;

  SequenceSpan* spans = nullptr;  ///< [tokens]. A row of no sequence gets one with no query.
  int32_t* slots = nullptr;       ///< [tokens, limit], in the order of their positions.

  int heads() const { return weights.width; }
  int head_dim() const { return queries.width / weights.width; }
};

inline SequenceBatch chosen_batch(const SequenceSpan* spans, const int32_t* slots, int tokens,
                                  int limit) {
  return {.sequences = spans,
          .block_tables = slots,
          .count = tokens,
          .decode_count = tokens,
          .total_queries = tokens,
          .max_query_len = 1,
          .max_key_len = limit};
}

/// Of a cache whose slots are evenly spaced, within blocks and across them.
inline CacheView by_slot(CacheView cache) {
  cache.keys.block_stride = cache.keys.slot_stride;
  cache.values.block_stride = cache.values.slot_stride;
  cache.num_blocks *= cache.block_size;
  cache.block_size = 1;
  return cache;
}

/// On the CPU, a token's results do not depend on the other tokens or heads of a call.
class LatentKernels {
 public:
  virtual ~LatentKernels() = default;

  virtual void prepare_heads(const PrepareHeadsArgs& args) = 0;
  virtual void multiply_heads(const MultiplyHeadsArgs& args) = 0;
  virtual void choose_keys(const ChooseKeysArgs& args) = 0;
};

}  // namespace lockstep
