#pragma once

// What the kernels that work row by row have in common.

#include <algorithm>
#include <initializer_list>
#include <type_traits>

#include "core/arithmetic.h"
#include "kernels/cuda/alignment.h"
#include "kernels/cuda/numbers.cuh"
#include "kernels/cuda/reduce.cuh"

namespace lockstep::cuda {

/// The 16-bit elements in 16 bytes.
inline constexpr int kWide = 8;
inline constexpr int kRowThreads = 256;

template <typename T>
__device__ __forceinline__ T* row_start(const Rows& rows, int row) {
  return static_cast<T*>(rows.data) + row * rows.stride;
}

inline bool is_empty(const Rows& rows) { return rows.count == 0 || rows.width == 0; }

/// Whether all the rows, and the arrays that go with them, split into aligned vectors of `kWide`.
inline bool are_wide(std::initializer_list<Rows> all,
                     std::initializer_list<const float*> arrays = {}) {
  const auto wide = [](const Rows& rows) {
    return rows.width % kWide == 0 && is_aligned(16, rows.data, rows.dtype, {rows.stride});
  };
  const auto aligned = [](const float* array) { return is_aligned(16, array, DType::float32, {}); };
  return std::ranges::all_of(all, wide) && std::ranges::all_of(arrays, aligned);
}

template <int kWidth, typename T>
__device__ __forceinline__ void add_to(Vector<float, kWidth>& values, const T* terms) {
  const auto more = load_floats<kWidth>(terms);
#pragma unroll
  for (int i = 0; i < kWidth; ++i) values.at[i] += more.at[i];
}

template <int kWidth, typename T>
__device__ __forceinline__ void multiply_by(Vector<float, kWidth>& values, float scale,
                                            const T* factors) {
  const auto more = load_floats<kWidth>(factors);
#pragma unroll
  for (int i = 0; i < kWidth; ++i) values.at[i] *= scale * more.at[i];
}

template <int kWidth>
__device__ __forceinline__ void multiply_by(Vector<float, kWidth>& values, float scale) {
#pragma unroll
  for (float& value : values.at) value *= scale;
}

template <int kWidth>
__device__ __forceinline__ float sum_of_squares(const Vector<float, kWidth>& values) {
  float sum = 0;
#pragma unroll
  for (const float value : values.at) sum += value * value;
  return sum;
}

/// Calls `visit` with a value of the 16-bit type and with the vector's width as a type.
template <typename Visitor>
void with_vector_type(DType type, bool wide, Visitor visit) {
  with_half_type(type, [&](auto element) {
    if (wide) return visit(element, std::integral_constant<int, kWide>{});
    visit(element, std::integral_constant<int, 1>{});
  });
}

/// A thread for each item of each row, or several items if a row is very long.
inline LaunchShape row_shape(int rows, int64_t items) {
  constexpr int64_t kMostBlocks = 65535;
  const int64_t blocks = std::min(ceil_div(items, kRowThreads), kMostBlocks);
  return {.grid = dim3(rows, blocks), .threads = kRowThreads};
}

__device__ __forceinline__ int row_index() { return static_cast<int>(blockIdx.x); }

/// Visits this thread's items of the row, under `row_shape`.
template <typename Index, typename Visitor>
__device__ __forceinline__ void for_own_items(Index items, Visitor visit) {
  const auto stride = static_cast<Index>(gridDim.y) * kRowThreads;
#pragma unroll 1
  for (Index i = static_cast<Index>(blockIdx.y) * kRowThreads + thread_index(); i < items;
       i += stride) {
    visit(i);
  }
}

}  // namespace lockstep::cuda
