#pragma once

// Which rows and keys a block works on. Blocks work that out from the lengths on the device, since
// the host's bounds may be loose.

#include "kernels/cuda/attention/params.cuh"
#include "kernels/cuda/reduce.cuh"

namespace lockstep::cuda {

/// Held as two bounds, since a `Range` costs the prefill kernels up to 20 more registers.
struct KeyRange {
  int begin = 0;
  int end = 0;

  __device__ bool contains(int key) const { return key >= begin && key < end; }
  __device__ KeyRange operator&(KeyRange other) const {
    return {max(begin, other.begin), min(end, other.end)};
  }
};

/// The keys that the window keeps for any query from position `first` to `last`. With the two
/// swapped, those that it keeps for all of them.
__device__ __forceinline__ KeyRange window_of(const ScoreOptions& score, int first, int last) {
  return {first - score.window_left, last + score.window_right + 1};
}

/// One query of one head. Where a tile has no such row, the fields name a harmless neighbour.
struct Row {
  int query = 0;
  int head = 0;
  int position = 0;
  bool real = false;
};

/// A tile of rows of one sequence and KV head.
struct Work {
  int sequence = 0;
  SequenceSpan span;
  int kv_head = 0;
  int first_head = 0;  ///< Of the query heads that read `kv_head`.
  int heads = 0;
  int first_row = 0;
  int first_position = 0;
  KeyRange keys;         ///< Those that some row may keep. No other is read.
  KeyRange common_keys;  ///< Those that the window keeps for every row.

  __device__ Row row(const AttentionParams& params, int index) const {
    const int query = params.group.quotient(first_row + index);
    const int head = first_row + index - query * params.group.value();
    const int nearest = min(query, span.query_len - 1);
    return {.query = nearest,
            .head = first_head + min(head, heads - 1),
            .position = span.key_len - span.query_len + nearest,
            .real = query < span.query_len && head < heads};
  }

  /// In elements.
  __device__ int64_t offset(const HeadTensor& tensor, const Row& row) const {
    return sequence * tensor.sequence_stride + (span.first_row + row.query) * tensor.row_stride +
           row.head * tensor.head_stride;
  }

  template <typename T>
  __device__ T* address(const HeadTensor& tensor, const Row& row) const {
    return static_cast<T*>(tensor.data) + offset(tensor, row);
  }

  __device__ void limit_to(KeyRange limit) {
    keys = keys & limit;
    common_keys = common_keys & keys;
  }
};

struct TilePlace {
  int sequence = 0;
  int kv_head = 0;
  int first_row = 0;
  int rows = 0;
};

__device__ __forceinline__ Work make_work(const AttentionParams& params, const TilePlace& place) {
  const HeadLayout& heads = params.args.heads;
  const int group_start = place.kv_head * heads.group - heads.first_head % heads.group;
  Work work{.sequence = place.sequence,
            .span = params.args.batch.sequences[place.sequence],
            .kv_head = place.kv_head,
            .first_head = max(group_start, 0),
            .first_row = place.first_row};
  work.heads = min(group_start + heads.group, heads.query_heads) - work.first_head;
  work.first_position = work.row(params, 0).position;
  const int last_position = work.row(params, place.rows - 1).position;
  work.keys = window_of(params.args.score, work.first_position, last_position);
  work.common_keys = window_of(params.args.score, last_position, work.first_position);
  work.limit_to({0, work.span.key_len});
  return work;
}

/// Shared memory starts with the block's work, since the main loop has no registers to spare for
/// it.
inline constexpr int kWorkBytes = 128;

/// The whole block calls this, with the same work.
__device__ __forceinline__ const Work& share_work(const Work& work) {
  static_assert(sizeof(Work) <= kWorkBytes);
  auto* shared = reinterpret_cast<Work*>(shared_memory());
  if (thread_index() == 0) *shared = work;
  __syncthreads();
  return *shared;
}

/// Where an item falls when each sequence's items follow those of the one before.
struct Item {
  int sequence = -1;  ///< -1 past the last item.
  int index = 0;      ///< Among the sequence's items.
  int count = 0;      ///< Of the sequence's items.
};

/// A whole warp calls this. `count_items` takes a `SequenceSpan`.
template <typename CountItems>
__device__ __forceinline__ Item find_item(const AttentionParams& params, int item,
                                          CountItems count_items) {
  const int end = params.first_sequence + params.sequences;
  for (int first = params.first_sequence; first < end; first += kWarpSize) {
    const int sequence = first + lane_index();
    const int count = sequence < end ? count_items(params.args.batch.sequences[sequence]) : 0;
    const int through = warp_running_sum(count);
    if (const int lane = first_lane(item < through); lane >= 0) {
      return {.sequence = first + lane,
              .index = item - __shfl_sync(kWholeWarp, through - count, lane),
              .count = __shfl_sync(kWholeWarp, count, lane)};
    }
    item -= __shfl_sync(kWholeWarp, through, kWarpSize - 1);
  }
  return {};
}

}  // namespace lockstep::cuda
