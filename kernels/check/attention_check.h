#pragma once

#include <optional>
#include <vector>

#include "kernels/backend.h"
#include "kernels/check/check_result.h"

namespace lockstep {

struct SequenceShape {
  int query_len = 0;
  int key_len = 0;
  int first_slot = 0;
  /// Sequences with the same id have the same queries, keys and values at the same positions.
  /// The default is the index in the batch.
  int id = -1;
};

enum class CacheOrder {
  pool,        ///< The back end's own, filled by `rotate_and_cache`.
  slot_major,  ///< [blocks, slots, heads, head_dim]
  head_major,  ///< [blocks, heads, slots, head_dim]
};

enum class Slopes { none, per_head, per_sequence };

/// One call of `Backend::attend`. Blocks are shuffled, and every slot that no sequence owns is NaN.
struct AttentionCase {
  std::vector<SequenceShape> sequences;
  int query_heads = 4;
  int group = 2;
  int first_head = 0;
  int head_dim = 64;

  CacheOrder layout = CacheOrder::pool;
  int block_size = 16;
  /// By default the back end's weight type. Queries have that type too, except that with the pool
  /// they have the activation type, as in the engine.
  std::optional<DType> cache_type;
  int64_t elements_before = 0;  ///< The blocks in use lie at least this far into the cache.
  bool padded = false;          ///< Queries are [sequences, rows], and not packed.
  int gap = 0;                  ///< Unused elements after each head.
  int slack = 0;                ///< How loose the batch's upper bounds are.

  double sharpness = 1;  ///< Multiplies the usual scale.
  float softcap = 0;
  Slopes slopes = Slopes::none;
  int bias_radius = 0;
  int window_left = -1;
  int window_right = 0;
  std::optional<DType> mask_type;  ///< Some rows of the mask keep nothing.
  BlockSparsity sparsity;
  double sinks = 0;  ///< Above 0, each head has a sink of up to this size, of either sign.

  bool log_sum_exp = false;
  int partition_len = 0;
  bool partition_outputs = false;
};

/// The result's values are [queries, heads, head_dim], in the order of the batch.
CheckResult check_attention(Backend& backend, const AttentionCase& shape);

}  // namespace lockstep
