#pragma once

// Turning heads, and writing them to the cache: for a kernel of its own, or on the way to
// attention.

#include <cuda_fp8.h>

#include "kernels/cuda/rows.cuh"

namespace lockstep::cuda {

struct RotateParams {
  RotateAndCacheArgs args;
  DType square_type = DType::float32;
  bool wide = false;   ///< Whether heads split into vectors of `kWide`.
  int lanes_log2 = 0;  ///< Of the lanes of a warp that share a head.
};

RotateParams plan_rotation(const RotateAndCacheArgs& args);

/// Where a token's key or value head goes in the cache.
template <typename T, int kWidth>
class HeadWriter {
 public:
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
  int64_t start_;
  DType type_;
  float scale_;
};

/// Every rounding is spelt out, so that all kernels with a copy of this agree.
template <int kWidth>
__device__ __forceinline__ void turn(Vector<float, kWidth>& low, Vector<float, kWidth>& high,
                                     const float* cosines, const float* sines) {
  const auto cosine = load_floats<kWidth>(cosines);
  const auto sine = load_floats<kWidth>(sines);
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    const float x = low.at[i];
    low.at[i] = fmaf(x, cosine.at[i], -__fmul_rn(high.at[i], sine.at[i]));
    high.at[i] = fmaf(x, sine.at[i], __fmul_rn(high.at[i], cosine.at[i]));
  }
}

/// A lane's share of one head of one token. Its items are vectors of pairs, and then vectors of the
/// elements that do not turn: item `at` has the elements from `pairs + at`, and their partners.
template <typename T, int kWidth>
class HeadShare {
 public:
  /// Heads count on from the queries to the keys and the values. One past those does nothing.
  __device__ HeadShare(const RotateParams& params, int row, int head)
      : args_(params.args),
        square_type_(params.square_type),
        row_(row),
        lanes_(1 << params.lanes_log2),
        head_(head),
        pairs_(args_.angles.width / 2),
        slot_(args_.slots[row]) {}

  __device__ T* in() const { return row_start<T>(args_.qkv, row_) + head_ * args_.heads.head_dim; }

  /// The whole warp calls this. `write_query` takes a place in the head, and the vector for it.
  template <typename WriteQuery>
  __device__ __forceinline__ void run(WriteQuery write_query) const {
    float scale = args_.query_norm != nullptr ? norm_scale() : 1;
    if (is_value() && !args_.value_norm) scale = 1;
    if (key() < 0 && args_.query_growth > 0) {
      const int periods = args_.positions[row_] / args_.growth_period;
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
    const auto write = [&](int at, const Vector<float, kWidth>& values) {
      key() < 0 ? write_query(at, values) : make_writer().write(at, values);
    };
    for_each([&](int at) {
      auto high = load(pairs_ + at);
      if (at < pairs_) {
        auto low = load(at);
        const float* cosines = row_start<float>(args_.angles, row_) + at;
        if (!is_value()) turn(low, high, cosines, cosines + pairs_);
        write(at, low);
      }
      write(pairs_ + at, high);
    });
  }

 private:
  __device__ int key() const { return head_ - args_.heads.query_heads; }
  __device__ bool is_value() const { return key() >= args_.heads.kv_heads; }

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
    if (const void* given = args_.mean_squares) {
      const int at = 2 * row_ + (key() >= 0);
      return rsqrtf(args_.epsilon + (square_type_ == DType::float64
                                         ? static_cast<float>(static_cast<const double*>(given)[at])
                                         : static_cast<const float*>(given)[at]));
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
    const CacheView& cache = args_.cache;
    return {cache, is_value() ? cache.values : cache.keys, slot_,
            is_value() ? key() - args_.heads.kv_heads : key()};
  }

  const RotateAndCacheArgs& args_;
  DType square_type_;
  int row_;
  int lanes_;
  int head_;
  int pairs_;
  int64_t slot_;
};

}  // namespace lockstep::cuda
