#pragma once

// The index rules and addressing of the public operators, written once for the CPU and for CUDA.

#include <cmath>

#include "core/range.h"
#include "kernels/anywhere.h"
#include "kernels/operator_args.h"

namespace lockstep {

/// A column of -1 reads an array of one dimension.
LOCKSTEP_ANYWHERE int64_t index_at(const IndexArray& array, int64_t row, int64_t column = -1) {
  if (array.data == nullptr) return array.otherwise;
  const int64_t at = row * array.row_stride + (column < 0 ? 0 : column);
  return array.wide ? static_cast<const int64_t*>(array.data)[at]
                    : static_cast<const int32_t*>(array.data)[at];
}

/// Reads indices, and remembers the first that is out of range.
struct IndexReader {
  IndexFault fault;

  LOCKSTEP_ANYWHERE bool failed() const { return fault.name != nullptr; }

  /// Gives `low` in place of a bad index, so that arithmetic on it cannot overflow.
  LOCKSTEP_ANYWHERE int64_t read(const IndexArray& array, int64_t row, int64_t low, int64_t high,
                                 const char* source, int64_t column = -1) {
    const int64_t value = index_at(array, row, column);
    if (value >= low && value <= high) return value;
    if (!failed()) fault = {array.name, source, row, column, value, low, high};
    return low;
  }
};

/// Sequence b's part of running sums.
LOCKSTEP_ANYWHERE Range read_range(const IndexArray& sums, int b, const Limit& total,
                                   const Limit& longest, IndexReader& reader) {
  const int64_t first = reader.read(sums, b, 0, b == 0 ? 0 : total.size, total.source);
  reader.read(sums, b + 1, first, total.size, total.source);
  const int64_t end = reader.read(sums, b + 1, first, first + longest.size, longest.source);
  return {.first = static_cast<int>(first), .count = static_cast<int>(end - first)};
}

struct SequencePlan {
  SequenceSpan span;
  int32_t own_block = 0;
  int32_t cached = 0;
  int32_t added = 0;
};

LOCKSTEP_ANYWHERE Range read_queries(const PrepareArgs& args, int b, IndexReader& reader) {
  const Limit& total = args.total_queries;
  const Limit& longest = args.max_query_len;
  if (args.query_starts.data == nullptr) {
    const int64_t count = reader.read(args.query_lens, b, 0, longest.size, longest.source);
    return {.count = static_cast<int>(count)};
  }
  const Range rows = read_range(args.query_starts, b, total, longest, reader);
  if (b + 1 == args.count) {
    reader.read(args.query_starts, b + 1, total.size, total.size, total.source);
  }
  return rows;
}

/// All but the entries of the block table are checked.
LOCKSTEP_ANYWHERE SequencePlan plan_sequence(const PrepareArgs& args, int b, IndexReader& reader) {
  SequencePlan plan;
  const Range rows = read_queries(args, b, reader);
  if (args.key_for_query && rows.count == 0) return plan;

  const bool paged = args.block_table.name != nullptr;
  const Limit& longest = args.max_key_len;
  Range keys;
  if (args.key_starts.data != nullptr) {
    keys = read_range(args.key_starts, b, args.total_keys, longest, reader);
    if (paged) keys.first = 0;
  } else {
    plan.added = args.key_for_query ? rows.count : args.new_rows;
    plan.cached = reader.read(args.cached, b, 0, longest.size - plan.added, longest.source);
    if (args.max_cached.source != nullptr) {
      reader.read(args.cached, b, 0, args.max_cached.size, args.max_cached.source);
    }
    const int end = plan.cached + plan.added;
    keys.first = reader.read(args.left_pads, b, 0, end, args.cached.name);
    keys.count = end - keys.first;
    plan.own_block =
        args.cache_rows.data == nullptr
            ? b
            : reader.read(args.cache_rows, b, 0, args.blocks.size - 1, args.blocks.source);
  }
  plan.span.first_row = rows.first;
  plan.span.query_len = args.skip_if_no_keys && keys.count == 0 ? 0 : rows.count;
  plan.span.key_len = keys.count;
  plan.span.first_slot = keys.first;
  plan.span.table_offset = paged ? static_cast<int32_t>(b * args.block_table.row_stride) : b;
  return plan;
}

/// One of `lanes` threads that share a loop.
struct Lane {
  int index = 0;
  int count = 1;
};

LOCKSTEP_ANYWHERE IndexFault check_sequence(const PrepareArgs& args, int b, Lane lane) {
  IndexReader reader;
  const SequencePlan plan = plan_sequence(args, b, reader);
  if (reader.failed() || args.block_table.name == nullptr) return reader.fault;
  const int64_t end = int64_t{plan.span.first_slot} + plan.span.key_len;
  const int first = plan.span.first_slot < plan.cached ? plan.span.first_slot : plan.cached;
  for (int64_t n = first / args.block_size + lane.index; n * args.block_size < end;
       n += lane.count) {
    reader.read(args.block_table, b, 0, args.blocks.size - 1, args.blocks.source, n);
  }
  return reader.fault;
}

/// `valid` says that every sequence passed its check.
LOCKSTEP_ANYWHERE void write_sequence(const PrepareArgs& args, int b, Lane lane, bool valid) {
  IndexReader reader;
  const SequencePlan plan = valid ? plan_sequence(args, b, reader) : SequencePlan{};
  if (lane.index == 0) {
    args.spans[b] = plan.span;
    args.own_blocks[b] = plan.own_block;
    args.positions[b] = valid ? plan.cached : -1;
  }
  for (int64_t row = lane.index; row < args.new_rows; row += lane.count) {
    int64_t slot = -1;
    if (row < plan.added) {
      const int64_t position = plan.cached + row;
      const int64_t block = args.block_table.name == nullptr
                                ? plan.own_block
                                : index_at(args.block_table, b, position / args.block_size);
      slot = block * args.block_size + position % args.block_size;
    }
    args.slots[int64_t{b} * args.new_rows + row] = slot;
  }
}

LOCKSTEP_ANYWHERE IndexFault check_row(const CheckIndicesArgs& args, int64_t row) {
  IndexReader reader;
  for (int c = 0; c < args.columns; ++c) {
    const int column = args.columns == 1 ? -1 : c;
    if (args.may_be_negative && index_at(args.indices, row, column) < 0) continue;
    const Limit limit = c == 0 ? args.limits[0] : args.limits[1];
    reader.read(args.indices, row, 0, limit.size - 1, limit.source, column);
  }
  return reader.fault;
}

LOCKSTEP_ANYWHERE void write_row(const CheckIndicesArgs& args, int64_t row, bool valid) {
  for (int c = 0; c < args.columns; ++c) {
    args.out[row * args.columns + c] = valid ? index_at(args.indices, row, c) : -1;
  }
}

/// One head of a `HeadShape`.
struct HeadIndex {
  int64_t token = 0;  ///< Counted over all sequences.
  int64_t sequence = 0;
  int64_t row = 0;
  int64_t head = 0;

  LOCKSTEP_ANYWHERE int64_t offset_in(const HeadTensor& tensor) const {
    return sequence * tensor.sequence_stride + row * tensor.row_stride + head * tensor.head_stride;
  }
};

LOCKSTEP_ANYWHERE int64_t head_count(const HeadShape& shape) {
  return int64_t{shape.sequences} * shape.rows * shape.heads;
}

LOCKSTEP_ANYWHERE HeadIndex head_index(const HeadShape& shape, int64_t n) {
  const int64_t token = n / shape.heads;
  return {token, token / shape.rows, token % shape.rows, n % shape.heads};
}

/// Where `store_heads` puts a head, or -1 if it skips it.
LOCKSTEP_ANYWHERE int64_t stored_offset(const StoreHeadsArgs& args, const HeadIndex& at) {
  const int64_t slot = args.slots == nullptr ? at.token : args.slots[at.token];
  if (slot < 0 || (args.rotary.pairs > 0 && args.rotary.positions[at.sequence] < 0)) return -1;
  return slot / args.block_size * args.to.block_stride +
         slot % args.block_size * args.to.slot_stride + at.head * args.to.head_stride;
}

/// Element d of a turned head is `x[d] * cos[pair] + sign * x[partner] * sin[pair]`.
struct RotaryPartner {
  int pair = 0;
  int partner = 0;
  float sign = 0;
};

LOCKSTEP_ANYWHERE RotaryPartner rotary_partner(const RotaryTable& rotary, int d) {
  if (rotary.interleaved) return {d / 2, d ^ 1, d % 2 == 0 ? -1.0F : 1.0F};
  if (d < rotary.pairs) return {d, d + rotary.pairs, -1};
  return {d - rotary.pairs, d - rotary.pairs, 1};
}

/// The shares of two softmax states in their union.
struct MergeWeights {
  float a = 0;
  float b = 0;
  float log_sum_exp = 0;

  /// A state with no share may hold anything.
  LOCKSTEP_ANYWHERE float blend(float x, float y) const {
    return (a == 0 ? 0 : a * x) + (b == 0 ? 0 : b * y);
  }
};

LOCKSTEP_ANYWHERE MergeWeights merge_weights(const MergeStatesArgs& args, const HeadIndex& at) {
  const auto read = [&at](const HeadTensor& tensor) {
    const float value = static_cast<const float*>(tensor.data)[at.offset_in(tensor)];
    return value == INFINITY ? -INFINITY : value;
  };
  const float a = read(args.a.log_sum_exp);
  const float b = read(args.b.log_sum_exp);
  if (a == -INFINITY && b == -INFINITY) return {0, 0, -INFINITY};
  const float largest = a > b ? a : b;
  const float sum = expf(a - largest) + expf(b - largest);
  return {expf(a - largest) / sum, expf(b - largest) / sum, largest + logf(sum)};
}

/// Where run n of a block starts.
LOCKSTEP_ANYWHERE std::byte* run_at(const BlockRuns& pool, int64_t block, int64_t n) {
  return pool.data + block * pool.block_stride + n / pool.inner * pool.outer_stride +
         n % pool.inner * pool.inner_stride;
}

}  // namespace lockstep
