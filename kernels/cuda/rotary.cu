#include <cuda_fp8.h>

#include <bit>

#include "kernels/cuda/operations.h"
#include "kernels/cuda/rows.cuh"

namespace lockstep::cuda {
namespace {

__global__ void __launch_bounds__(kRowThreads)
    angles_kernel(const __grid_constant__ RotaryAnglesArgs args) {
  const int pairs = args.out.width / 2;
  float* out = row_start<float>(args.out, row_index());
  for_own_items(pairs, [&](int pair) {
    const float angle = static_cast<float>(args.positions[row_index()]) * args.frequencies[pair];
    float sine = 0;
    float cosine = 0;
    sincosf(angle, &sine, &cosine);
    out[pair] = args.scale * cosine;
    out[pairs + pair] = args.scale * sine;
  });
}

struct RotateParams {
  RotateAndCacheArgs args;
  int lanes_log2 = 0;  ///< Of the lanes of a warp that share a head.
};

/// Where one head of a token goes: back to its row, or into the cache.
template <typename T, int kWidth>
class HeadWriter {
 public:
  __device__ explicit HeadWriter(T* in_row) : data_(in_row) {}

  __device__ HeadWriter(const CacheView& cache, const PagedTensor& tensor, int64_t slot, int head)
      : data_(tensor.data),
        start_(slot / cache.block_size * tensor.block_stride +
               slot % cache.block_size * tensor.slot_stride + head * tensor.head_stride),
        type_(cache.dtype),
        scale_(tensor.scale) {}

  __device__ __forceinline__ void write(int at, const Vector<float, kWidth>& values) const {
    if (!is_fp8(type_)) return store_floats(static_cast<T*>(data_) + start_ + at, values);
    Vector<uint8_t, kWidth> bytes;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const float stored = values.at[i] / scale_;
      bytes.at[i] = type_ == DType::fp8_e4m3
                        ? __nv_cvt_float_to_fp8(stored, __NV_SATFINITE, __NV_E4M3)
                        : __nv_cvt_float_to_fp8(stored, __NV_SATFINITE, __NV_E5M2);
    }
    *reinterpret_cast<decltype(bytes)*>(static_cast<uint8_t*>(data_) + start_ + at) = bytes;
  }

 private:
  void* data_;
  int64_t start_ = 0;
  DType type_ = DType::float16;  ///< Only whether it is FP8, and which, matters.
  float scale_ = 1;
};

template <int kWidth>
__device__ __forceinline__ void turn(Vector<float, kWidth>& low, Vector<float, kWidth>& high,
                                     const float* cosines, const float* sines) {
  const auto cosine = load_floats<kWidth>(cosines);
  const auto sine = load_floats<kWidth>(sines);
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    const float x = low.at[i];
    low.at[i] = x * cosine.at[i] - high.at[i] * sine.at[i];
    high.at[i] = x * sine.at[i] + high.at[i] * cosine.at[i];
  }
}

/// A lane's share of one head of one token. Its items are vectors of pairs, and then vectors of the
/// elements that do not turn: item `at` has the elements from `pairs + at`, and their partners.
template <typename T, int kWidth>
class HeadShare {
 public:
  __device__ HeadShare(const RotateParams& params, int thread)
      : args_(params.args),
        lanes_(1 << params.lanes_log2),
        head_(thread >> params.lanes_log2),
        pairs_(args_.angles.width / 2),
        slot_(args_.slots[row_index()]) {}

  /// The whole warp calls this.
  __device__ __forceinline__ void run() const {
    float scale = args_.query_norm != nullptr ? norm_scale() : 1;
    if (is_value() && !args_.value_norm) scale = 1;
    if (key() < 0 && args_.query_growth > 0) {
      const int periods = args_.positions[row_index()] / args_.growth_period;
      scale *= 1 + args_.query_growth * logf(static_cast<float>(1 + periods));
    }
    const float* weights = is_value() ? nullptr : key() < 0 ? args_.query_norm : args_.key_norm;
    if (weights != nullptr && args_.mean_squares != nullptr)
      weights += (key() < 0 ? head_ : key()) * args_.heads.head_dim;
    const auto load = [&](int at) {
      auto values = load_floats<kWidth>(in() + at);
      weights != nullptr ? multiply_by(values, scale, weights + at) : multiply_by(values, scale);
      return values;
    };
    for_each([&](int at) {
      const HeadWriter<T, kWidth> writer = make_writer();
      auto high = load(pairs_ + at);
      if (at < pairs_) {
        auto low = load(at);
        const float* cosines = row_start<float>(args_.angles, row_index()) + at;
        if (!is_value()) turn(low, high, cosines, cosines + pairs_);
        writer.write(at, low);
      }
      writer.write(pairs_ + at, high);
    });
  }

 private:
  __device__ int key() const { return head_ - args_.heads.query_heads; }
  __device__ bool is_value() const { return key() >= args_.heads.kv_heads; }
  __device__ T* in() const {
    return row_start<T>(args_.qkv, row_index()) + head_ * args_.heads.head_dim;
  }

  template <typename Visitor>
  __device__ __forceinline__ void for_each(Visitor visit) const {
    if (key() >= 2 * args_.heads.kv_heads || (key() >= 0 && slot_ < 0)) return;
#pragma unroll 1
    for (int at = (lane_index() & (lanes_ - 1)) * kWidth; pairs_ + at < args_.heads.head_dim;
         at += lanes_ * kWidth) {
      visit(at);
    }
  }

  __device__ __forceinline__ float norm_scale() const {
    if (const auto* given = static_cast<const float*>(args_.mean_squares)) {
      return rsqrtf(given[2 * row_index() + (key() >= 0)] + args_.epsilon);
    }
    float squares = 0;
    for_each([&](int at) {
      squares += sum_of_squares(load_floats<kWidth>(in() + pairs_ + at));
      if (at < pairs_) squares += sum_of_squares(load_floats<kWidth>(in() + at));
    });
    for (int distance = lanes_ / 2; distance > 0; distance /= 2) {
      squares += __shfl_xor_sync(kWholeWarp, squares, distance);
    }
    return rsqrtf(squares / static_cast<float>(args_.heads.head_dim) + args_.epsilon);
  }

  __device__ __forceinline__ HeadWriter<T, kWidth> make_writer() const {
    if (key() < 0) return HeadWriter<T, kWidth>(in());
    const CacheView& cache = args_.cache;
    return {cache, is_value() ? cache.values : cache.keys, slot_,
            is_value() ? key() - args_.heads.kv_heads : key()};
  }

  const RotateAndCacheArgs& args_;
  int lanes_;
  int head_;
  int pairs_;
  int64_t slot_;
};

template <typename T, int kWidth>
__global__ void __launch_bounds__(kRowThreads)
    rotate_kernel(const __grid_constant__ RotateParams params) {
  HeadShare<T, kWidth>(params, static_cast<int>(blockIdx.y) * kRowThreads + thread_index()).run();
}

/// A block for each token's queries, and one for its keys.
template <typename T>
__global__ void __launch_bounds__(kRowThreads)
    mean_squares_kernel(const __grid_constant__ MeanSquaresArgs args) {
  const HeadLayout& heads = args.heads;
  const bool keys = blockIdx.y == 1;
  const int first = keys ? heads.query_heads + (heads.first_head % heads.group != 0) : 0;
  const int end = heads.query_heads + (keys ? heads.kv_heads : 0);
  const T* row = row_start<T>(args.qkv, row_index());
  float squares = 0;
  for (int at = first * heads.head_dim + thread_index(); at < end * heads.head_dim;
       at += kRowThreads) {
    const auto value = static_cast<float>(row[at]);
    squares += value * value;
  }
  squares = block_reduce<kRowThreads>(squares, Sum{}, shared_memory());
  const int width = args.all_query_heads / (keys ? heads.group : 1) * heads.head_dim;
  if (thread_index() == 0)
    static_cast<float*>(args.out)[2 * row_index() + keys] = squares / static_cast<float>(width);
}

}  // namespace

void mean_squares(const MeanSquaresArgs& args, const Queue& queue) {
  if (args.qkv.count == 0) return;
  with_half_type(args.qkv.dtype, [&]<typename T>(T) {
    launch(
        mean_squares_kernel<T>,
        LaunchShape{dim3(args.qkv.count, 2), kRowThreads, kRowThreads / kWarpSize * sizeof(float)},
        queue.stream(), args);
  });
}

void rotary_angles(const RotaryAnglesArgs& args, const Queue& queue) {
  if (is_empty(args.out)) return;
  launch(angles_kernel, row_shape(args.out.count, args.out.width / 2), queue.stream(), args);
}

void rotate_and_cache(const RotateAndCacheArgs& args, const Queue& queue) {
  const int heads = args.heads.query_heads + 2 * args.heads.kv_heads;
  const int head_dim = args.heads.head_dim;
  if (args.qkv.count == 0 || heads == 0 || head_dim == 0) return;
  require_cache_type(args.cache.dtype, args.qkv.dtype);
  const int pairs = args.angles.width / 2;
  const bool wide = pairs % kWide == 0 &&
                    are_wide({args.qkv, args.angles}, {args.query_norm, args.key_norm}) &&
                    is_aligned(kWide * size_of(args.cache.dtype), args.cache, head_dim);
  with_vector_type(args.qkv.dtype, wide, [&]<typename T>(T, auto width) {
    const unsigned lanes = std::min((head_dim - pairs) / width(), kWarpSize);
    const auto lanes_log2 = static_cast<int>(std::bit_width(lanes - 1));
    launch(rotate_kernel<T, width()>, row_shape(args.qkv.count, heads << lanes_log2),
           queue.stream(), RotateParams{args, lanes_log2});
  });
}

}  // namespace lockstep::cuda
