// The product that the others are checked against, and that serves where they do not. It takes any
// size, alignment and form of weights.

#include "kernels/cuda/operations.h"
#include "kernels/cuda/quantized/weight.cuh"
#include "kernels/cuda/rows.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kWarps = kRowThreads / kWarpSize;
/// A warp reads one output's weights once for so many rows.
constexpr int kTileRows = 8;
constexpr int kMostTiles = 65535;

struct PlainParams {
  Rows in;
  quantized::Layout layout;
  const std::byte* weights = nullptr;
  Rows out;
  bool accumulate = false;
};

template <typename T>
__device__ __forceinline__ void store(const PlainParams& params, int row, int output, float sum) {
  T& out = row_start<T>(params.out, row)[output];
  out = static_cast<T>(params.accumulate ? sum + static_cast<float>(out) : sum);
}

template <typename T>
__device__ __forceinline__ void multiply_tile(const PlainParams& params, int first, int output) {
  const int rows = min(kTileRows, params.out.count - first);
  float sums[kTileRows] = {};
#pragma unroll 1
  for (int input = lane_index(); input < params.in.width; input += kWarpSize) {
    const float weight = weight_at<T>(params.layout, params.weights, output, input);
#pragma unroll
    for (int i = 0; i < kTileRows; ++i) {
      if (i >= rows) continue;
      sums[i] += weight * static_cast<float>(row_start<T>(params.in, first + i)[input]);
    }
  }
#pragma unroll
  for (int i = 0; i < kTileRows; ++i) {
    const float sum = warp_reduce(sums[i], Sum{});
    if (i >= rows || lane_index() != 0) continue;
    if (params.out.dtype == DType::float32) {
      store<float>(params, first + i, output, sum);
    } else {
      store<T>(params, first + i, output, sum);
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(kRowThreads)
    plain_product_kernel(const __grid_constant__ PlainParams params) {
  const int output = static_cast<int>(blockIdx.x) * kWarps + warp_index();
  if (output >= params.out.width) return;
  const int stride = static_cast<int>(gridDim.y) * kTileRows;
#pragma unroll 1
  for (int row = static_cast<int>(blockIdx.y) * kTileRows; row < params.out.count; row += stride) {
    multiply_tile<T>(params, row, output);
  }
}

}  // namespace

void plain_product(const Rows& in, const void* weights, const Rows& out, bool accumulate,
                   const Queue& queue) {
  plain_product(in, quantized::Layout({out.width, in.width}), weights, out, accumulate, queue);
}

void plain_product(const Rows& in, const quantized::Layout& layout, const void* weights,
                   const Rows& out, bool accumulate, const Queue& queue) {
  const dim3 grid(ceil_div(out.width, kWarps),
                  std::min(ceil_div(out.count, kTileRows), kMostTiles));
  with_half_type(in.dtype, [&]<typename T>(T) {
    launch(plain_product_kernel<T>, LaunchShape{grid, kRowThreads}, queue.stream(),
           PlainParams{in, layout, static_cast<const std::byte*>(weights), out, accumulate});
  });
}

}  // namespace lockstep::cuda
