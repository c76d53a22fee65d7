#pragma once

// The loop at the heart of the attention kernels: online softmax between two tensor-core products.

#include "kernels/cuda/attention/key_stream.cuh"

namespace lockstep::cuda {

/// What to subtract from a row's scores. While it has no key, its own maximum would give NaN.
__device__ __forceinline__ float softmax_base(float largest) {
  return largest == -kInfinity ? 0 : largest;
}

/// A row's softmax over some of its keys, with scores in powers of two.
struct SoftmaxState {
  float largest = -kInfinity;
  float sum = 0;  ///< Of 2 to the power of each score less the largest.

  /// Once all of a row's keys are in, takes in its head's sink, if there is one. Returns the factor
  /// for the weighted sum of the values.
  __device__ float add_sink(const AttendArgs& args, const Row& row) {
    if (args.score.sinks == nullptr) return 1;
    // With every rounding spelt out, so that all copies of this agree.
    const float sink = __fmul_rn(args.score.sinks[row.head], kLog2E);
    const float base = softmax_base(fmaxf(largest, sink));
    const float decay = ptx::exp2(largest - base);
    *this = {fmaxf(largest, sink), fmaf(sum, decay, ptx::exp2(sink - base))};
    return decay;
  }

  /// What turns the weighted sum of stored values into the output.
  __device__ float normaliser(const AttendArgs& args) const {
    return sum == 0 ? 0 : __fdividef(args.cache.values.scale, sum);
  }

  __device__ void store_log_sum_exp(const AttendArgs& args, const Work& work,
                                    const Row& row) const {
    if (args.log_sum_exp.data == nullptr) return;
    *work.address<float>(args.log_sum_exp, row) = largest * kLn2 + logf(sum);
  }
};

/// Starts a warp's copy of `kRows` of the work's queries.
template <int kRows, int kDim>
__device__ __forceinline__ void copy_queries(const AttentionParams& params, const Work& work,
                                             Tile<kDim> queries, int first_row) {
  const Row row = work.row(params, first_row + lane_index() % kRows);
  const auto* from = work.address<const uint16_t>(params.args.query, row);
  copy_rows<kRows>(queries, first_row, {reinterpret_cast<const std::byte*>(from), row.real},
                   {.bytes = params.query_format.bytes, .aligned = params.query_format.aligned});
  ptx::commit_copies();
}

/// One warp's rows. A lane has a share of two rows in each 16, numbered from 0 by `slot`.
template <typename Shape>
class WarpAttention {
  using T = typename Shape::Element;
  static constexpr int kDim = Shape::kDim;
  static constexpr int kKeys = Shape::kKeys;
  static constexpr int kBands = Shape::kWarpRows / kMmaSize;
  static constexpr int kColumnWarps = Shape::kColumnWarps;
  static constexpr int kOwnColumns = kDim / kColumnWarps;
  static constexpr int kScoreQuads = kBands * kKeys / 8;
  using Scores = float[kBands][kKeys / 8][4];
  using Weights = uint32_t[kBands][kKeys / kMmaSize][4];

 public:
  static constexpr int kSlots = 2 * kBands;
  /// Where warps that share rows add up their parts of the scores. It follows the stream's ring.
  static constexpr int kExchangeBytes =
      kColumnWarps == 1 ? 0 : Shape::kTeam * kWarpSize * sizeof(Scores);

  __device__ WarpAttention(const AttentionParams& params, const Work& work, int first_row)
      : params_(params), work_(work), first_row_(first_row) {}

  /// The whole block calls this, after `copy_queries` and the making of the stream.
  __device__ __forceinline__ void run(Tile<kDim> queries, KeyStream<Shape>& stream) {
    await_queries();
    while (!stream.done()) add_tile(queries, stream);
  }

  /// The steps of `run`. A warp that is not `busy` only helps with the stream.
  __device__ __forceinline__ static void await_queries() {
    ptx::wait_copies<2>();
    __syncthreads();
  }
  __device__ __forceinline__ void add_tile(Tile<kDim> queries, KeyStream<Shape>& stream,
                                           bool busy = true) {
    Scores scores = {};
    Weights weights = {};
    const Tile<kDim> keys = stream.take_keys();
    const int first_key = stream.first_key();
    if constexpr (kColumnWarps == 1) {
      if (busy) {
        multiply_keys(queries, keys, scores);
        score(first_key, scores);
        update_softmax(scores, weights);
      }
      const Tile<kDim> values = stream.take_values();
      if (busy) multiply_values(weights, values);
    } else {
      // The stream's barriers serve the exchange too.
      auto* exchange = reinterpret_cast<float4*>(stream.ring_end()) + lane_index() +
                       (warp_index() - turn()) * kScoreQuads * kWarpSize;
      if (busy) {
        multiply_keys(queries, keys, scores);
        give_scores(scores, exchange);
      }
      const Tile<kDim> values = stream.take_values();
      if (!busy) return;
      gather_scores(exchange, scores);
      score(first_key, scores);
      update_softmax(scores, weights);
      multiply_values(weights, values);
    }
  }

  /// Forgets the keys so far.
  __device__ __forceinline__ void restart() {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      states_[slot] = {};
#pragma unroll
      for (int i = 0; i < RowShare<kOwnColumns>::kCount; ++i) output(slot)[i] = 0;
    }
  }

  /// The row's index in the work's tile.
  __device__ int row_of(int slot) const { return first_row_ + slot * 8 + lane_index() / 4; }
  /// The weighted sum of the values, in the warp's own columns.
  __device__ RowShare<kOwnColumns> output(int slot) { return {output_[slot / 2], slot % 2}; }
  /// Where element i of that is in the head.
  __device__ static int column_of(int i) {
    return RowShare<kOwnColumns>::column(i % 4) + (i / 4 * kColumnWarps + turn()) * kMmaSize;
  }
  /// The whole warp calls this.
  __device__ SoftmaxState state(int slot) const {
    return {__fmul_rn(states_[slot].largest, unit()), warp_reduce<4>(states_[slot].sum, Sum{})};
  }

 private:
  __device__ static int turn() { return warp_index() % kColumnWarps; }

  /// What turns a score into a power of two. Plain kernels save a multiplication by scaling here.
  __device__ float unit() const { return (Shape::kPlain ? params_.args.score.scale : 1) * kLog2E; }

  __device__ __forceinline__ void multiply_keys(Tile<kDim> queries, Tile<kDim> keys,
                                                Scores& scores) const {
    const int lane = lane_index();
    const int query_start = queries.offset(first_row_ + lane % 16, lane / 16 + 2 * turn());
    const int key_start = keys.offset(lane / 16 * 8 + lane % 8, lane / 8 % 2 + 2 * turn());
#pragma unroll
    for (int d = 0; d < kDim / kMmaSize; d += kColumnWarps) {
      uint32_t a[kBands][4];
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        ptx::load_matrices(a[band], queries.beyond(query_start, band * kMmaSize, 2 * d));
      }
#pragma unroll
      for (int k = 0; k < kKeys / kMmaSize; ++k) {
        uint32_t b[4];
        ptx::load_matrices(b, keys.beyond(key_start, k * kMmaSize, 2 * d));
#pragma unroll
        for (int band = 0; band < kBands; ++band) {
          ptx::mma<T>(scores[band][2 * k], a[band], b[0], b[1]);
          ptx::mma<T>(scores[band][2 * k + 1], a[band], b[2], b[3]);
        }
      }
    }
  }

  __device__ __forceinline__ static void give_scores(const Scores& scores, float4* exchange) {
#pragma unroll
    for (int k = 0; k < kScoreQuads; ++k) {
      const float (&own)[4] = scores[k % kBands][k / kBands];
      exchange[(k * kColumnWarps + turn()) * kWarpSize] = {own[0], own[1], own[2], own[3]};
    }
  }

  /// Every warp adds in the same order, so all of them come to the same weights.
  __device__ __forceinline__ static void gather_scores(const float4* exchange, Scores& scores) {
#pragma unroll
    for (int k = 0; k < kScoreQuads; ++k) {
      float (&sums)[4] = scores[k % kBands][k / kBands];
      sums[0] = sums[1] = sums[2] = sums[3] = 0;
#pragma unroll
      for (int warp = 0; warp < kColumnWarps; ++warp) {
        const float4 part = exchange[(k * kColumnWarps + warp) * kWarpSize];
        sums[0] += part.x;
        sums[1] += part.y;
        sums[2] += part.z;
        sums[3] += part.w;
      }
    }
  }

  __device__ __forceinline__ void score(int first_key, Scores& scores) const {
    const auto scorer = [&](int slot) {
      return RowScorer<kKeys>{params_.args,
                              work_,
                              work_.row(params_, row_of(slot)),
                              first_key,
                              {scores[slot / 2], slot % 2}};
    };
    if constexpr (!Shape::kPlain) {
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) scorer(slot).apply_options();
    }
    if (first_key < work_.common_keys.begin || first_key + kKeys > work_.common_keys.end) {
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) scorer(slot).apply_window();
    }
  }

  // Each lane keeps its own part of a row's sum until the end.
  __device__ __forceinline__ void update_softmax(Scores& scores, Weights& weights) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const RowShare<kKeys> row{scores[slot / 2], slot % 2};
      SoftmaxState& state = states_[slot];
      float largest = state.largest;
#pragma unroll
      for (int i = 0; i < row.kCount; ++i) largest = fmaxf(largest, row[i]);
      largest = warp_reduce<4>(largest, Largest{});

      const float base = softmax_base(largest);
      const float decay = ptx::exp2((state.largest - base) * unit());
      state = {largest, state.sum * decay};
#pragma unroll
      for (int i = 0; i < RowShare<kOwnColumns>::kCount; ++i) output(slot)[i] *= decay;
#pragma unroll
      for (int i = 0; i < row.kCount; i += 2) {
        const float low = weight(row[i], base);
        const float high = weight(row[i + 1], base);
        state.sum += low + high;
        // Two 16 x 8 results lie in registers just as one 16 x 16 operand does.
        weights[slot / 2][i / 4][i % 4 + slot % 2] = pack_pair<T>(low, high);
      }
    }
  }

  // A bias may be so large that the fused form's rounding error would overflow.
  __device__ float weight(float score, float base) const {
    return ptx::exp2(Shape::kPlain ? fmaf(score, unit(), -base * unit()) : (score - base) * unit());
  }

  __device__ __forceinline__ void multiply_values(const Weights& weights, Tile<kDim> values) {
    const int start = values.offset(lane_index() % 16, lane_index() / 16 + 2 * turn());
#pragma unroll
    for (int k = 0; k < kKeys / kMmaSize; ++k) {
#pragma unroll
      for (int d = 0; d < kOwnColumns / kMmaSize; ++d) {
        uint32_t b[4];
        ptx::load_matrices_transposed(b, values.beyond(start, k * kMmaSize, 2 * d * kColumnWarps));
#pragma unroll
        for (int band = 0; band < kBands; ++band) {
          ptx::mma<T>(output_[band][2 * d], weights[band][k], b[0], b[1]);
          ptx::mma<T>(output_[band][2 * d + 1], weights[band][k], b[2], b[3]);
        }
      }
    }
  }

  const AttentionParams& params_;
  const Work& work_;
  int first_row_;
  float output_[kBands][kOwnColumns / 8][4] = {};
  SoftmaxState states_[kSlots];
};

}  // namespace lockstep::cuda
