// Chooses each token's experts, and sorts the choices by expert.

#include <cfloat>
#include <climits>

#include "kernels/cuda/experts/operations.h"
#include "kernels/cuda/rows.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kSortThreads = 512;

/// Keys are finite, so minus infinity can mark those that are out.
__device__ __forceinline__ float as_key(float value) {
  return fminf(fmaxf(value, -FLT_MAX), FLT_MAX);
}

__device__ __forceinline__ float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

/// Visits the indices that this lane looks after.
template <typename Visitor>
__device__ __forceinline__ void for_own(int count, Visitor visit) {
#pragma unroll 1
  for (int i = lane_index(); i < count; i += kWarpSize) visit(i);
}

/// Gives every lane the first of the largest keys, and marks it.
__device__ __forceinline__ int take_best(float* keys, int count) {
  float own = -kInfinity;
  int place = 0;
  for_own(count, [&](int i) {
    if (keys[i] <= own) return;
    own = keys[i];
    place = i;
  });
  const float best = warp_reduce(own, Largest());
  place = -warp_reduce(own == best ? -place : INT_MIN, Largest());
  if (place % kWarpSize == lane_index()) keys[place] = -kInfinity;
  return place;
}

__device__ __forceinline__ void drop_groups(const RouteArgs& args, float* keys, float* worth) {
  const int size = args.logits.width / args.groups;
  __syncwarp();
  for_own(args.groups, [&](int group) {
    float best = -kInfinity;
    float second = -kInfinity;
    for (int i = group * size; i < (group + 1) * size; ++i) {
      second = fmaxf(second, fminf(best, keys[i]));
      best = fmaxf(best, keys[i]);
    }
    worth[group] = as_key(args.groups_by_two ? best + second : best);
  });
  for (int i = 0; i < args.kept_groups; ++i) take_best(worth, args.groups);
  __syncwarp();
  for_own(args.logits.width, [&](int i) {
    if (worth[i / size] != -kInfinity) keys[i] = -kInfinity;
  });
}

/// A block is one warp, and has one token. Lane i makes its choice i.
__global__ void __launch_bounds__(kWarpSize) route_kernel(const __grid_constant__ RouteArgs args) {
  const int experts = args.logits.width;
  const int per_token = args.active + (args.shared_gate ? 1 : 0);
  ExpertChoice* choices = args.choices + int64_t{row_index()} * per_token;
  if (args.sequences != nullptr && args.sequences[row_index()].query_len == 0) {
    return for_own(per_token, [&](int i) { choices[i] = {-1, 0}; });
  }
  const float* logits = row_start<float>(args.logits, row_index());
  auto* keys = reinterpret_cast<float*>(shared_memory());
  float largest = -kInfinity;
  for_own(experts, [&](int i) {
    const float bias = args.choice_bias != nullptr ? args.choice_bias[i] : 0;
    keys[i] = as_key(args.sigmoid ? sigmoid(logits[i]) + bias : logits[i]);
    largest = fmaxf(largest, logits[i]);
  });
  largest = warp_reduce(largest, Largest());
  if (args.kept_groups < args.groups) drop_groups(args, keys, keys + experts);

  int expert = -1;
  for (int i = 0; i < args.active; ++i) {
    const int best = take_best(keys, experts);
    if (i == lane_index()) expert = best;
  }
  float score = 0;
  if (expert >= 0)
    score = args.sigmoid ? sigmoid(logits[expert]) : __expf(logits[expert] - largest);
  float divisor = 1;
  if (args.renormalise) {
    divisor = warp_reduce(score, Sum()) + 1e-20F;
  } else if (!args.sigmoid) {
    float own = 0;
    for_own(experts, [&](int i) { own += __expf(logits[i] - largest); });
    divisor = warp_reduce(own, Sum());
  }
  if (expert < 0) return;
  const float scale = args.expert_scales != nullptr ? args.expert_scales[expert] : 1;
  choices[lane_index()] = {expert, __fdividef(score, divisor) * args.scale * scale};
  atomicAdd(args.counts + expert, 1U);
  if (args.shared_gate && lane_index() == 0)
    choices[args.active] = {experts, sigmoid(logits[experts])};
}

struct SortParams {
  const ExpertChoice* choices = nullptr;
  int count = 0;
  const int32_t* widths = nullptr;
  int experts = 0;
  int tile_rows = 0;
  int tile_count = 0;
  int32_t* order = nullptr;
  ExpertTile* tiles = nullptr;
};

template <typename Visitor>
__device__ __forceinline__ void for_own_choices(const SortParams& params, Visitor visit) {
  for (int index = thread_index(); index < params.count; index += kSortThreads) {
    const int expert = params.choices[index].expert;
    if (expert >= 0 && params.widths[expert] > 0) visit(index, expert);
  }
}

/// One warp turns each expert's count into its first place, and cuts its run into tiles.
__device__ __forceinline__ void lay_out(const SortParams& params, int* places) {
  int rows_before = 0;
  int tiles_before = 0;
  for (int base = 0; base < params.experts; base += kWarpSize) {
    const int expert = base + lane_index();
    const int rows = expert < params.experts ? places[expert] : 0;
    const int tiles = (rows + params.tile_rows - 1) / params.tile_rows;
    const int rows_end = rows_before + warp_running_sum(rows);
    const int tiles_end = tiles_before + warp_running_sum(tiles);
    if (expert < params.experts) places[expert] = rows_end - rows;
    for (int i = 0; i < tiles; ++i) {
      const int first = rows_end - rows + i * params.tile_rows;
      params.tiles[tiles_end - tiles + i] = {expert, first,
                                             min(params.tile_rows, rows_end - first)};
    }
    rows_before = __shfl_sync(kWholeWarp, rows_end, kWarpSize - 1);
    tiles_before = __shfl_sync(kWholeWarp, tiles_end, kWarpSize - 1);
  }
  for_own(params.tile_count - tiles_before,
          [&](int i) { params.tiles[tiles_before + i] = {0, 0, 0}; });
}

/// One block. An expert's choices come in any order, on which no result depends.
__global__ void __launch_bounds__(kSortThreads)
    sort_choices_kernel(const __grid_constant__ SortParams params) {
  auto* places = reinterpret_cast<int*>(shared_memory());
  for (int i = thread_index(); i < params.experts; i += kSortThreads) places[i] = 0;
  __syncthreads();
  for_own_choices(params, [&](int /*index*/, int expert) { atomicAdd(places + expert, 1); });
  __syncthreads();
  if (warp_index() == 0) lay_out(params, places);
  __syncthreads();
  for_own_choices(
      params, [&](int index, int expert) { params.order[atomicAdd(places + expert, 1)] = index; });
}

}  // namespace

void route(const RouteArgs& args, const Queue& queue) {
  if (args.logits.count == 0) return;
  const size_t shared_bytes = sizeof(float) * (args.logits.width + args.groups);
  launch(route_kernel, {dim3(args.logits.count), kWarpSize, shared_bytes}, queue.stream(), args);
}

void sort_choices(const ExpertArgs& args, const ExpertTable& table, int tile_rows, int tile_count,
                  const Queue& queue) {
  launch(sort_choices_kernel, {dim3(1), kSortThreads, sizeof(int) * table.count}, queue.stream(),
         SortParams{args.choices, args.in.count * args.per_token, table.widths, table.count,
                    tile_rows, tile_count, args.order, args.tiles});
}

}  // namespace lockstep::cuda
