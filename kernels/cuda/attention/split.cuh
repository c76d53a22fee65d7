#pragma once

// How the decode kernel cuts sequences into parts, and how the parts' results merge.

#include "kernels/cuda/attention/flash.cuh"
#include "kernels/cuda/rotary.cuh"

namespace lockstep::cuda {

/// A shorter part is not worth a block and a merge.
inline constexpr int kLeastPartKeys = 128;
/// One warp merges a row's parts, so more would take longer than they save.
inline constexpr int kMostParts = 128;

/// One row's result over some keys is a `SoftmaxState` and then, this many floats from its start,
/// the weighted sum of the values.
inline constexpr int kResultHeader = 8;

struct DecodeParams {
  AttentionParams attention;
  int row_tiles = 0;  ///< For each sequence and KV head.
  /// Above 0, the caller's length of a part. Otherwise the batch is cut into about `even_parts`.
  int part_keys = 0;
  int even_parts = 0;
  /// [parts, queries, heads, result_floats], or null if no sequence is long enough to cut.
  float* results = nullptr;
  unsigned* arrivals = nullptr;  ///< [parts, tiles]. A sequence uses those of its first part.
  int result_floats = 0;
  RotateParams rotation;  ///< It has no tokens if the queries and the cache are ready.

  __host__ __device__ int64_t part_floats() const {
    return int64_t{attention.max_query_len} * attention.args.heads.query_heads * result_floats;
  }

  __device__ float* result(int part, const Row& row) const {
    return results + part * part_floats() +
           int64_t{row.query * attention.args.heads.query_heads + row.head} * result_floats;
  }
};

/// Sequences of one part store no result. Each other has at most twice as many parts as it adds to
/// the count beyond one a sequence, so the results' size need not grow with the batch.
__device__ __forceinline__ int place_results(int sequences_before, int parts_before) {
  return min(parts_before, 2 * (parts_before - sequences_before));
}

/// Those that some query of the sequence may keep.
__device__ __forceinline__ KeyRange kept_keys(const AttentionParams& params,
                                              const SequenceSpan& span) {
  if (span.query_len == 0) return {};
  return KeyRange{0, span.key_len} &
         window_of(params.args.score, span.key_len - span.query_len, span.key_len - 1);
}

/// Calls `visit` with a value of the 16-bit type, and with the size to pad a head to as a type.
/// Memory sets the pace of a decode, and padding a head reads none, so four sizes serve all.
template <typename Visitor>
void with_padded_head(const AttendArgs& args, Visitor visit) {
  with_half_type(args.query.dtype, [&](auto element) {
    const int size = args.heads.head_dim;
    if (size <= 64) return visit(element, std::integral_constant<int, 64>{});
    if (size <= 128) return visit(element, std::integral_constant<int, 128>{});
    if (size <= 256) return visit(element, std::integral_constant<int, 256>{});
    visit(element, std::integral_constant<int, kWidestHead>{});
  });
}

/// Cuts by the batch's real lengths, so that one long sequence among short ones gets most blocks.
class Splitter {
 public:
  /// A whole warp calls this.
  __device__ __forceinline__ explicit Splitter(const DecodeParams& params) : params_(params) {
    if (params.results == nullptr || params.part_keys > 0) return;
    const AttentionParams& attention = params.attention;
    int total = 0;
#pragma unroll 4
    for (int i = lane_index(); i < attention.sequences; i += kWarpSize) {
      const SequenceSpan& span = attention.args.batch.sequences[attention.first_sequence + i];
      total += tiles_in(kept_keys(attention, span));
    }
    total = warp_reduce(total, Sum{});
    part_tiles_ = max(divide_up(total, params.even_parts), kLeastPartKeys / kMmaSize);
  }

  /// At least 1. Rounding down keeps a batch of equal sequences within one wave of blocks.
  __device__ __forceinline__ int count_parts(const SequenceSpan& span) const {
    if (params_.results == nullptr) return 1;
    const KeyRange keys = kept_keys(params_.attention, span);
    if (params_.part_keys > 0) return max(divide_up(keys.end, params_.part_keys), 1);
    return min(max(tiles_in(keys) / part_tiles_, 1), kMostParts);
  }

  __device__ __forceinline__ KeyRange keys_of(const SequenceSpan& span, const Item& part) const {
    const KeyRange keys = kept_keys(params_.attention, span);
    const bool given = params_.part_keys > 0;
    const int length = given ? params_.part_keys : divide_up(tiles_in(keys), part.count) * kMmaSize;
    const int begin = (given ? 0 : keys.begin / kMmaSize * kMmaSize) + part.index * length;
    return {begin, begin + length};
  }

 private:
  __device__ static int divide_up(int value, int unit) { return (value + unit - 1) / unit; }
  __device__ static int tiles_in(KeyRange keys) {
    return divide_up(keys.end, kMmaSize) - keys.begin / kMmaSize;
  }

  const DecodeParams& params_;
  int part_tiles_ = 1;
};

/// One row's result, spread over a warp.
template <int kDim>
class MergedRow {
 public:
  /// Merges `count` results that lie `stride` floats apart.
  __device__ __forceinline__ MergedRow(const float* results, int count, int64_t stride,
                                       int head_dim)
      : head_dim_(head_dim) {
#pragma unroll 1
    for (int part = lane_index(); part < count; part += kWarpSize) {
      state_.largest = fmaxf(state_.largest, results[part * stride]);
    }
    state_.largest = warp_reduce(state_.largest, Largest{});
#pragma unroll(kDim <= kWidestForOneWarp ? 8 : 2)
    for (int part = 0; part < count; ++part) {
      const float* result = results + part * stride;
      const float weight = ptx::exp2(result[0] - softmax_base(state_.largest));
      state_.sum += weight * result[1];
      for_each([&](int i, int d) { output_[i] += weight * result[kResultHeader + d]; });
    }
  }

  __device__ const SoftmaxState& state() const { return state_; }

  __device__ __forceinline__ void store_result(float* result) const {
    if (lane_index() == 0) *reinterpret_cast<SoftmaxState*>(result) = state_;
    for_each([&](int i, int d) { result[kResultHeader + d] = output_[i]; });
  }

  template <typename T>
  __device__ __forceinline__ void store_scaled(float factor, T* to) const {
    for_each([&](int i, int d) { to[d] = static_cast<T>(output_[i] * factor); });
  }

  template <typename T>
  __device__ __forceinline__ void store_output(const AttendArgs& args, const Work& work,
                                               const Row& row) const {
    SoftmaxState whole = state_;
    const float decay = whole.add_sink(args, row);
    store_scaled(decay * whole.normaliser(args), work.address<T>(args.out, row));
    if (lane_index() == 0) whole.store_log_sum_exp(args, work, row);
  }

 private:
  template <typename Visitor>
  __device__ __forceinline__ void for_each(Visitor visit) const {
#pragma unroll
    for (int i = 0; i < kDim / kWarpSize; ++i) {
      if (const int d = i * kWarpSize + lane_index(); d < head_dim_) visit(i, d);
    }
  }

  int head_dim_;
  SoftmaxState state_;
  float output_[kDim / kWarpSize] = {};
};

}  // namespace lockstep::cuda
