#pragma once

// A row of logits is cut into runs. Many blocks sum the runs up, so that the one block that then
// chooses need read only those that matter. The cuts depend on the vocabulary alone.

#include "kernels/cuda/numbers.cuh"
#include "kernels/cuda/reduce.cuh"
#include "kernels/decode_kernels.h"

namespace lockstep::cuda {

/// A warp has this many loads in flight in each lane, and a run is a multiple of what they bring.
inline constexpr int kRunBatch = 8;

struct Run {
  float largest = -kInfinity;  ///< Plus infinity if any logit is NaN.
  float sum = 0;               ///< Of the likelihoods, with that of the largest as 1.
};

struct alignas(16) RunSummary {
  // Each has a sum only if it is scored, or if top-p needs it.
  Run raw;      ///< Of the model's logits.
  Run changed;  ///< After the mask and the adjustments, at the row's temperature.
};

struct SampleParams {
  SampleArgs args;
  const SampleTables* tables = nullptr;
  int first_row = 0;
  int run_tokens = 0;
  int runs = 0;
  RunSummary* summaries = nullptr;  ///< [rows, runs]
  float* copies = nullptr;          ///< [rows, vocabulary]
};

struct RunsOfLogits {
  float* data = nullptr;
  int count = 0;
  int run_tokens = 0;

  /// Visits this lane's tokens of a run that its warp shares.
  template <typename Visitor>
  __device__ __forceinline__ void for_run(int run, Visitor visit) const {
    const int end = min((run + 1) * run_tokens, count);
#pragma unroll 1
    for (int start = run * run_tokens + lane_index(); start < end; start += kRunBatch * kWarpSize) {
      float logits[kRunBatch];
#pragma unroll
      for (int i = 0; i < kRunBatch; ++i) {
        logits[i] = start + i * kWarpSize < end ? data[start + i * kWarpSize] : 0;
      }
#pragma unroll
      for (int i = 0; i < kRunBatch; ++i) {
        if (start + i * kWarpSize < end) visit(start + i * kWarpSize, logits[i]);
      }
    }
  }
};

/// One of a launch's rows, and what its settings come to.
struct RowTask {
  __device__ RowTask(const SampleParams& params, int place)
      : params(params), place(place), row(params.args.rows[params.first_row + place]) {}

  __device__ bool chooses() const { return row.forced_token < 0; }
  __device__ bool adjusts() const {
    return chooses() && (row.adjustment_count > 0 || row.pending >= 0);
  }
  __device__ bool masks() const { return chooses() && row.first_mask >= 0; }
  __device__ bool scores_own() const { return row.top_count >= 0 && row.processed == 0; }
  __device__ bool scores_changed() const {
    return chooses() && row.top_count >= 0 && row.processed != 0;
  }
  /// The changes go into a copy if the model's own logits are needed later.
  __device__ bool copies() const { return scores_own() && (masks() || adjusts()); }
  /// Clamped, since 0 times infinity would spoil the best token's weight.
  __device__ float coldness() const {
    return row.temperature == 0 ? 1 : fminf(1 / row.temperature, 1e38F);
  }

  __device__ RunsOfLogits raw() const {
    const SampleArgs& args = params.args;
    return {args.logits + (params.first_row + place) * args.stride, args.vocabulary,
            params.run_tokens};
  }
  __device__ RunsOfLogits changed() const {
    RunsOfLogits logits = raw();
    if (copies()) logits.data = params.copies + int64_t{place} * logits.count;
    return logits;
  }
  __device__ RunSummary& summary(int run) const {
    return params.summaries[place * params.runs + run];
  }

  const SampleParams& params;
  int place;
  const SampleRow& row;
};

/// Applies the masks and the adjustments to so many rows, and writes their summaries.
void summarise_runs(const SampleParams& params, int rows, cudaStream_t stream);

}  // namespace lockstep::cuda
