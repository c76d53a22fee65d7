#pragma once

// The arguments of attention, for the engine and the public operators alike. Every pointer is to
// device memory, and every stride counts elements. The structs are plain, so kernels take them.

#include <lockstep/dtype.h>

#include <cstdint>

namespace lockstep {

/// Which KV head each query head uses. A rank's first and last groups may be partial: local query
/// head h reads local KV head `(first_head + h) / group - first_head / group`.
struct HeadLayout {
  int query_heads = 0;
  int kv_heads = 0;
  int group = 1;       ///< Query heads a KV head, in the whole model.
  int first_head = 0;  ///< The global index of local query head 0.
  int head_dim = 0;
};

/// Where element d of (block, slot, head) is: `data + block * block_stride + slot * slot_stride +
/// head * head_stride + d`.
struct PagedTensor {
  void* data = nullptr;
  int64_t block_stride = 0;
  int64_t slot_stride = 0;
  int64_t head_stride = 0;
  float scale = 1;  ///< For FP8: the stored value times this is the real one.
};

/// One layer's keys and values. A cache that is not paged is one large block a sequence.
struct CacheView {
  PagedTensor keys;
  PagedTensor values;
  DType dtype = DType::float16;
  int num_blocks = 0;
  int block_size = 0;
  /// The inside of a block is in the back end's own order. Only `Backend::cache_view` sets this.
  bool packed = false;
};

/// One sequence of a batch. Its queries are its last `query_len` positions.
struct SequenceSpan {
  int32_t first_row = 0;  ///< See `HeadTensor`.
  int32_t query_len = 0;  ///< With 0, nothing is read or written.
  int32_t key_len = 0;
  int32_t first_slot = 0;    ///< Key j is in slot `first_slot + j` of the blocks in the table.
  int32_t table_offset = 0;  ///< Where its block table starts in `SequenceBatch::block_tables`.
};

struct SequenceBatch {
  const SequenceSpan* sequences = nullptr;
  const int32_t* block_tables = nullptr;
  int count = 0;
  /// The first `decode_count` sequences have at most one query each.
  int decode_count = 0;
  /// Upper bounds, which may be loose. A replayed graph keeps them while the lengths change.
  int total_queries = 0;
  int max_query_len = 0;
  int max_key_len = 0;
};

/// Query i and head h of sequence b start at `data + b * sequence_stride + (first_row + i) *
/// row_stride + h * head_stride`. Packed batches have no sequence stride; padded ones no first row.
struct HeadTensor {
  void* data = nullptr;
  DType dtype = DType::float32;
  int64_t sequence_stride = 0;
  int64_t row_stride = 0;
  int64_t head_stride = 0;
};

/// With `kb = j / block_size` and `qb = p / block_size`, key j is kept if `kb > qb - local_blocks`
/// or `(kb + offset) % vert_stride == 0`. The offset is `head * step + 1` with the global query
/// head, or for a negative step `kv_head * -step + 1` with the global KV head.
struct BlockSparsity {
  int vert_stride = 0;  ///< The pattern is on above 1.
  int local_blocks = 0;
  int block_size = 64;
  int head_sliding_step = 0;
};

/// How the query at position p scores key j, in the order of the fields.
struct ScoreOptions {
  float scale = 1;
  float softcap = 0;  ///< Above 0, `s = softcap * tanh(s / softcap)`.
  /// Adds `-slope * |p - j|`, with the slope at `[b * alibi_sequence_stride + h]`.
  const float* alibi_slopes = nullptr;
  int64_t alibi_sequence_stride = 0;
  /// Adds `[h * (2 * bias_radius + 1) + bias_radius + clamp(j - p, -bias_radius, bias_radius)]`.
  const float* relative_bias = nullptr;
  int bias_radius = 0;
  /// Keeps `p - window_left <= j <= p + window_right`, where -1 is unbounded. The default is
  /// causal.
  int window_left = -1;
  int window_right = 0;
  /// Keeps key j if element j of the query's row is above 0. Heads share it.
  HeadTensor mask;
  BlockSparsity sparsity;
  /// For each head, one more score that counts in the softmax's sum, and has no value.
  const float* sinks = nullptr;
};

/// Where the first pass leaves each partition's state, for a caller that wants to see it. Only for
/// batches of one query a sequence. Partitions past a sequence's end are left alone.
struct PartitionOutputs {
  float* max_scores = nullptr;  ///< [sequences, heads, count]
  float* exp_sums = nullptr;    ///< [sequences, heads, count]
  void* outputs = nullptr;      ///< [sequences, heads, count, head_dim], normalised, in out's type.
  int count = 0;
};

/// A row with no key left gives zeros. Slots that a sequence does not own may hold anything.
struct AttendArgs {
  HeadTensor query;
  CacheView cache;
  HeadLayout heads;
  SequenceBatch batch;
  ScoreOptions score;
  HeadTensor out;          ///< In the query's type.
  HeadTensor log_sum_exp;  ///< Optional: one float32 for each query and head.
  int partition_len = 0;   ///< Keys a partition. With 0 the back end chooses.
  PartitionOutputs partitions;
};

}  // namespace lockstep
