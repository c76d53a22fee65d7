// The work on each head before and after latent attention.

#include <cuda_fp8.h>

#include "kernels/cuda/attention/tile.cuh"
#include "kernels/cuda/latents/operations.h"
#include "kernels/cuda/rows.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;

template <typename T>
__device__ __forceinline__ T* head_start(const HeadRows& heads, int token, int head) {
  return row_start<T>(heads.rows, token) + int64_t{head} * heads.head_stride;
}

/// One head of one token, spread over a warp.
template <typename T>
class PreparedHead {
 public:
  __device__ __forceinline__ PreparedHead(const PrepareHeadsArgs& args, int token, int head)
      : args_(args), token_(token), in_(head_start<T>(args.in, token, head)) {
    if (args.normed == 0) return;
    if (args.bias != nullptr) centre_ = mean_of([](float x) { return x; });
    const float centre = centre_;
    scale_ = rsqrtf(mean_of([=](float x) { return (x - centre) * (x - centre); }) + args.epsilon);
  }

  __device__ __forceinline__ float operator[](int d) const {
    const int pairs = args_.angles.width / 2;
    const int at = d - args_.first_turned;
    if (at < 0 || at >= 2 * pairs) return normed(d);
    const bool second = args_.adjacent ? at % 2 == 1 : at >= pairs;
    const int gap = args_.adjacent ? 1 : pairs;
    const int pair = args_.adjacent ? at / 2 : second ? at - pairs : at;
    const float* angle = row_start<float>(args_.angles, token_) + pair;
    const float other = second ? normed(d - gap) : -normed(d + gap);
    return normed(d) * angle[0] + other * angle[pairs];
  }

 private:
  template <typename Term>
  __device__ __forceinline__ float mean_of(Term term) const {
    float sum = 0;
#pragma unroll 8
    for (int d = lane_index(); d < args_.normed; d += kWarpSize) {
      sum += term(static_cast<float>(in_[d]));
    }
    return warp_reduce(sum, Sum{}) / static_cast<float>(args_.normed);
  }

  __device__ __forceinline__ float normed(int d) const {
    const auto value = static_cast<float>(in_[d]);
    if (d >= args_.normed) return value;
    return (value - centre_) * scale_ * args_.weight[d] +
           (args_.bias != nullptr ? args_.bias[d] : 0);
  }

  const PrepareHeadsArgs& args_;
  int token_;
  const T* in_;
  float centre_ = 0;
  float scale_ = 1;
};

/// The grid is [tokens, heads], and the warps of a block share the elements of a head.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    prepare_heads_kernel(const __grid_constant__ PrepareHeadsArgs args) {
  const int token = row_index();
  const auto head = static_cast<int>(blockIdx.y);
  const CacheView& cache = args.cache;
  const bool caches = args.slots != nullptr;
  const int64_t slot = caches ? args.slots[token] : 0;
  if (slot < 0) return;
  const int64_t start = !caches ? 0
                                : slot / cache.block_size * cache.keys.block_stride +
                                      slot % cache.block_size * cache.keys.slot_stride;
  void* out = caches ? cache.keys.data : head_start<T>(args.out, token, head);
  const PreparedHead<T> prepared(args, token, head);
#pragma unroll 1
  for (int d = thread_index(); d < args.in.rows.width; d += static_cast<int>(blockDim.x)) {
    const float value = prepared[d];
    if (caches && is_fp8(cache.dtype)) {
      const float stored = value / cache.keys.scale;
      static_cast<uint8_t*>(out)[start + d] =
          cache.dtype == DType::fp8_e4m3 ? __nv_cvt_float_to_fp8(stored, __NV_SATFINITE, __NV_E4M3)
                                         : __nv_cvt_float_to_fp8(stored, __NV_SATFINITE, __NV_E5M2);
    } else {
      static_cast<T*>(out)[start + d] = static_cast<T>(value);
    }
  }
}

/// A block's share of a product has this many tokens and outputs, and a stage so many inputs.
constexpr int kSide = kWarps * kMmaSize;
constexpr int kStages = 3;
using Square = Tile<kSide>;
constexpr int kSquareBytes = kSide * Square::kPitch;

struct HeadProductParams {
  MultiplyHeadsArgs args;
  bool aligned = false;  ///< The inputs and the weights, as in `RowFormat`.
};

/// The grid is [tokens, outputs, heads]. Each warp has 16 of the block's tokens.
template <typename T>
class HeadProduct {
 public:
  __device__ explicit HeadProduct(const HeadProductParams& params)
      : args_(params.args), aligned_(params.aligned) {}

  __device__ __forceinline__ void run() {
    const int stages = (inputs() + kSide - 1) / kSide;
#pragma unroll 1
    for (int stage = 1 - kStages; stage < stages; ++stage) {
      ptx::wait_copies<kStages - 2>();
      __syncthreads();
      if (stage + kStages - 1 < stages) fetch(stage + kStages - 1);
      ptx::commit_copies();
      if (stage >= 0 && first_token() < args_.in.rows.count) multiply(stage);
    }
    store();
  }

 private:
  __device__ static int first_row() { return warp_index() * kMmaSize; }
  __device__ static int first_token() { return static_cast<int>(blockIdx.x) * kSide + first_row(); }
  __device__ static int first_output() { return static_cast<int>(blockIdx.y) * kSide; }
  __device__ static int head() { return static_cast<int>(blockIdx.z); }
  __device__ static Square square(int stage, int which) {
    return {shared_memory() + (stage % kStages * 2 + which) * kSquareBytes};
  }
  __device__ int inputs() const { return args_.in.rows.width; }
  __device__ int outputs() const { return args_.out.rows.width; }

  __device__ __forceinline__ void copy(Square to, const T* row, bool read, int left) const {
    copy_rows<kMmaSize>(to, first_row(), {reinterpret_cast<const std::byte*>(row), read},
                        {.bytes = min(left, kSide) * 2, .aligned = aligned_});
  }

  __device__ __forceinline__ void fetch(int stage) const {
    const int first_input = stage * kSide;
    const int token = first_token() + lane_index() % kMmaSize;
    const int tokens = args_.in.rows.count;
    copy(square(stage, 0), head_start<T>(args_.in, min(token, tokens - 1), head()) + first_input,
         token < tokens, inputs() - first_input);
    const int input = first_input + first_row() + lane_index() % kMmaSize;
    const int64_t row = int64_t{head()} * inputs() + min(input, inputs() - 1);
    copy(square(stage, 1), static_cast<const T*>(args_.weights) + row * outputs() + first_output(),
         input < inputs(), outputs() - first_output());
  }

  __device__ __forceinline__ void multiply(int stage) {
    const int lane = lane_index();
    const int in_start = Square::offset(first_row() + lane % 16, lane / 16);
    const int weight_start = Square::offset(lane % 16, lane / 16);
#pragma unroll
    for (int k = 0; k < kSide / kMmaSize; ++k) {
      uint32_t a[4];
      ptx::load_matrices(a, square(stage, 0).beyond(in_start, 0, 2 * k));
#pragma unroll
      for (int n = 0; n < kSide / kMmaSize; ++n) {
        uint32_t b[4];
        ptx::load_matrices_transposed(b,
                                      square(stage, 1).beyond(weight_start, k * kMmaSize, 2 * n));
        ptx::mma<T>(sums_[2 * n], a, b[0], b[1]);
        ptx::mma<T>(sums_[2 * n + 1], a, b[2], b[3]);
      }
    }
  }

  __device__ __forceinline__ void store() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = first_token() + half * 8 + lane_index() / 4;
      if (token >= args_.in.rows.count) continue;
      T* out = head_start<T>(args_.out, token, head());
#pragma unroll
      for (int i = 0; i < kSide / 4; ++i) {
        const int output = first_output() + i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
        if (output < outputs()) out[output] = static_cast<T>(sums_[i / 2][half * 2 + i % 2]);
      }
    }
  }

  const MultiplyHeadsArgs& args_;
  bool aligned_;
  float sums_[kSide / 8][4] = {};
};

template <typename T>
__global__ void __launch_bounds__(kThreads)
    multiply_heads_kernel(const __grid_constant__ HeadProductParams params) {
  HeadProduct<T>(params).run();
}

}  // namespace

void prepare_heads(const PrepareHeadsArgs& args, const Queue& queue) {
  const Rows& in = args.in.rows;
  if (is_empty(in) || args.heads == 0) return;
  if (args.slots != nullptr) require_cache_type(args.cache.dtype, in.dtype);
  with_half_type(in.dtype, [&]<typename T>(T) {
    launch(prepare_heads_kernel<T>,
           LaunchShape{.grid = dim3(in.count, args.heads),
                       .threads = std::min(round_up(in.width, kWarpSize), kThreads)},
           queue.stream(), args);
  });
}

void multiply_heads(const MultiplyHeadsArgs& args, const Queue& queue) {
  const Rows& in = args.in.rows;
  const Rows& out = args.out.rows;
  if (is_empty(out) || args.heads == 0) return;
  const bool aligned =
      is_aligned(16, in.data, in.dtype, {in.width, in.stride, args.in.head_stride}) &&
      is_aligned(16, args.weights, in.dtype, {out.width});
  with_half_type(in.dtype, [&]<typename T>(T) {
    launch(multiply_heads_kernel<T>,
           LaunchShape{
               .grid = dim3(ceil_div(out.count, kSide), ceil_div(out.width, kSide), args.heads),
               .threads = kThreads,
               .shared_bytes = 2 * kStages * kSquareBytes},
           queue.stream(), HeadProductParams{args, aligned});
  });
}

}  // namespace lockstep::cuda
