// The one pass over whole rows of logits, with a warp for each run.

#include "core/arithmetic.h"
#include "kernels/cuda/sampling/runs.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;

__device__ __forceinline__ SampleTables tables_of(const SampleParams& params) {
  if (params.tables != nullptr) return *params.tables;
  return {params.args.adjustments, params.args.masks};
}

__device__ __forceinline__ float largest_in(const RunsOfLogits& logits, int run) {
  float largest = -kInfinity;
  logits.for_run(run, [&](int /*token*/, float logit) {
    largest = fmaxf(largest, logit < kInfinity ? logit : kInfinity);
  });
  return warp_reduce(largest, Largest{});
}

__device__ __forceinline__ float sum_in(const RunsOfLogits& logits, int run, float largest,
                                        float coldness) {
  if (fabsf(largest) == kInfinity) return 0;
  float sum = 0;
  logits.for_run(run,
                 [&](int /*token*/, float logit) { sum += __expf((logit - largest) * coldness); });
  return warp_reduce(sum, Sum{});
}

__device__ __forceinline__ void mask_or_copy(const RowTask& task, int run) {
  const uint32_t* mask =
      task.masks() ? tables_of(task.params).masks + task.row.first_mask : nullptr;
  const bool copies = task.copies();
  float* changed = task.changed().data;
  task.raw().for_run(run, [&](int token, float logit) {
    const bool allowed = mask == nullptr || (__ldg(mask + token / 32) >> token % 32 & 1) != 0;
    if (copies || !allowed) changed[token] = allowed ? logit : -kInfinity;
  });
}

__device__ __forceinline__ float adjusted(float logit, const SampleRow& row,
                                          const TokenAdjustment& adjustment) {
  logit += adjustment.bias;
  if (adjustment.generated > 0 || adjustment.in_prompt != 0) {
    logit = logit > 0 ? logit / row.repetition_penalty : logit * row.repetition_penalty;
  }
  logit -= row.frequency_penalty * static_cast<float>(adjustment.generated);
  return adjustment.generated > 0 ? logit - row.presence_penalty : logit;
}

/// Applies the biases and penalties of the block's tokens.
__device__ __forceinline__ void adjust(const RowTask& task) {
  const SampleRow& row = task.row;
  const int tokens = kWarps * task.params.run_tokens;
  const int first = static_cast<int>(blockIdx.x) * tokens;
  const auto own = [&](int token) { return token >= first && token < first + tokens; };
  const TokenAdjustment* all = tables_of(task.params).adjustments + row.first_adjustment;
  const int pending = row.pending < 0 ? kNoToken : task.params.args.previous_tokens[row.pending];
  float* logits = task.changed().data;
  bool listed = false;
  __syncthreads();
  for (int i = thread_index(); i < row.adjustment_count; i += kThreads) {
    TokenAdjustment adjustment = all[i];
    if (!own(adjustment.token)) continue;
    if (adjustment.token == pending) {
      listed = true;
      ++adjustment.generated;
    }
    logits[adjustment.token] = adjusted(logits[adjustment.token], row, adjustment);
  }
  if (__syncthreads_or(listed) == 0 && own(pending) && thread_index() == 0) {
    logits[pending] = adjusted(logits[pending], row, {.generated = 1});
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kThreads)
    summarise_runs_kernel(const __grid_constant__ SampleParams params) {
  const RowTask task(params, static_cast<int>(blockIdx.y));
  const int run = static_cast<int>(blockIdx.x) * kWarps + warp_index();
  Run raw{largest_in(task.raw(), run)};
  if (task.scores_own()) raw.sum = sum_in(task.raw(), run, raw.largest, 1);

  if (task.masks() || task.copies()) mask_or_copy(task, run);
  if (task.adjusts()) adjust(task);
  Run changed{task.masks() || task.adjusts() ? largest_in(task.changed(), run) : raw.largest};
  if (task.scores_changed() ||
      (task.chooses() && task.row.temperature != 0 && task.row.top_p < 1)) {
    changed.sum = sum_in(task.changed(), run, changed.largest, task.coldness());
  }
  if (lane_index() == 0 && run < params.runs) task.summary(run) = {raw, changed};
}

}  // namespace

void summarise_runs(const SampleParams& params, int rows, cudaStream_t stream) {
  launch(summarise_runs_kernel, {dim3(ceil_div(params.runs, kWarps), rows), kThreads}, stream,
         params);
}

}  // namespace lockstep::cuda
