#pragma once

#include "kernels/cuda/attention/flash.cuh"
#include "kernels/cuda/rotary.cuh"

namespace lockstep::cuda {

/// Fills the tile's first 16 rows with a decode's turned queries. The one part that reads the
/// token's own key and value puts them in the cache, so no block waits for another.
template <typename Shape>
__device__ __forceinline__ void rotate_heads(const RotateParams& rotation, const Work& work,
                                             Tile<Shape::kDim> queries) {
  using T = typename Shape::Element;
  const HeadLayout& all = rotation.args.heads;
#pragma unroll 1
  for (int i = thread_index(); i < kMmaSize * queries.kChunks; i += Shape::kThreads) {
    const int row = i / queries.kChunks;
    const int chunk = i % queries.kChunks;
    if (row >= work.heads || chunk * kWide >= all.head_dim) {
      *reinterpret_cast<uint4*>(queries.chunk(row, chunk)) = {};
    }
  }
  const bool caches = all.kv_heads > 0 && work.keys.contains(work.span.key_len - 1);
  const int heads = work.heads + (caches ? 2 : 0);
#pragma unroll 1
  for (int first = warp_index() * kWarpSize; first < heads << rotation.lanes_log2;
       first += Shape::kThreads) {
    const int index = (first + lane_index()) >> rotation.lanes_log2;
    const int kind = index < heads ? index - work.heads : 2;  // Key, value or none.
    const int head =
        kind < 0 ? work.first_head + index : all.query_heads + kind * all.kv_heads + work.kv_head;
    HeadShare<T, kWide>(rotation, work.span.first_row, head).run([&](int at, const auto& values) {
      store_floats(reinterpret_cast<T*>(queries.chunk(index, at / kWide)), values);
    });
  }
  __syncthreads();
}

}  // namespace lockstep::cuda
