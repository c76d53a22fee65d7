#include "kernels/cuda/rotary.cuh"

#include <bit>

#include "kernels/cuda/grid.cuh"
#include "kernels/cuda/operations.h"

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

template <typename T, int kWidth>
__global__ void __launch_bounds__(kRowThreads)
    rotate_kernel(const __grid_constant__ RotateParams params) {
  const int head =
      (static_cast<int>(blockIdx.y) * kRowThreads + thread_index()) >> params.lanes_log2;
  const HeadShare<T, kWidth> share(params, row_index(), head);
  share.run([&](int at, const auto& values) { store_floats(share.in() + at, values); });
}

struct SquaresParams {
  MeanSquaresArgs args;
  DType type = DType::float32;
};

/// A block for each token's queries, and one for its keys. A warp takes a head at a time.
template <typename T>
__global__ void __launch_bounds__(kRowThreads)
    mean_squares_kernel(const __grid_constant__ SquaresParams params) {
  const MeanSquaresArgs& args = params.args;
  const HeadLayout& heads = args.heads;
  const bool keys = blockIdx.y == 1;
  const int first = keys ? heads.query_heads + (heads.first_head % heads.group != 0) : 0;
  const int end = heads.query_heads + (keys ? heads.kv_heads : 0);
  const T* row = row_start<T>(args.qkv, row_index());
  const int width = args.all_query_heads / (keys ? heads.group : 1) * heads.head_dim;
  double mean = 0;
  for (int head = first + warp_index(); head < end; head += kRowThreads / kWarpSize) {
    float squares = 0;
    for (int d = lane_index(); d < heads.head_dim; d += kWarpSize) {
      const auto value = static_cast<float>(row[head * heads.head_dim + d]);
      squares = fmaf(value, value, squares);
    }
    squares = warp_reduce(squares, Sum{});
    if (lane_index() == 0) mean += on_grid(squares / static_cast<float>(width));
  }
  mean = block_reduce<kRowThreads>(mean, Sum{}, shared_memory());
  if (thread_index() != 0) return;
  const int at = 2 * row_index() + keys;
  if (params.type == DType::float64) {
    static_cast<double*>(args.out)[at] = mean;
  } else {
    static_cast<float*>(args.out)[at] = static_cast<float>(mean);
  }
}

}  // namespace

void mean_squares(const MeanSquaresArgs& args, DType square_type, const Queue& queue) {
  if (args.qkv.count == 0) return;
  with_half_type(args.qkv.dtype, [&]<typename T>(T) {
    launch(
        mean_squares_kernel<T>,
        LaunchShape{dim3(args.qkv.count, 2), kRowThreads, kRowThreads / kWarpSize * sizeof(double)},
        queue.stream(), SquaresParams{args, square_type});
  });
}

void rotary_angles(const RotaryAnglesArgs& args, const Queue& queue) {
  if (is_empty(args.out)) return;
  launch(angles_kernel, row_shape(args.out.count, args.out.width / 2), queue.stream(), args);
}

RotateParams plan_rotation(const RotateAndCacheArgs& args) {
  require_cache_type(args.cache.dtype, args.qkv.dtype);
  const int head_dim = args.heads.head_dim;
  const int pairs = args.angles.width / 2;
  const bool wide = pairs % kWide == 0 &&
                    are_wide({args.qkv, args.angles}, {args.query_norm, args.key_norm}) &&
                    is_aligned(kWide * size_of(args.cache.dtype), args.cache, head_dim);
  const unsigned lanes = std::min((head_dim - pairs) / (wide ? kWide : 1), kWarpSize);
  return {.args = args, .wide = wide, .lanes_log2 = static_cast<int>(std::bit_width(lanes - 1))};
}

void rotate_and_cache(const RotateAndCacheArgs& args, DType square_type, const Queue& queue) {
  const int heads = args.heads.query_heads + 2 * args.heads.kv_heads;
  if (args.qkv.count == 0 || heads == 0 || args.heads.head_dim == 0) return;
  RotateParams params = plan_rotation(args);
  params.square_type = square_type;
  with_vector_type(args.qkv.dtype, params.wide, [&]<typename T>(T, auto width) {
    launch(rotate_kernel<T, width()>, row_shape(args.qkv.count, heads << params.lanes_log2),
           queue.stream(), params);
  });
}

}  // namespace lockstep::cuda
