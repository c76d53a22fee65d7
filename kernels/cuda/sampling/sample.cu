// A block for each row of logits, which starts from the summaries of the row's runs.

#include <algorithm>

#include "core/arithmetic.h"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/sampling/operations.h"
#include "kernels/cuda/sampling/top_tokens.cuh"

namespace lockstep::cuda {
namespace {

/// The tokens that are still kept, with their likelihoods. Each filter only raises a floor.
class Candidates {
 public:
  __device__ Candidates(const Logits& logits, float largest, const RowTask& task)
      : logits_(logits), largest_(largest), coldness_(task.coldness()), min_p_(task.row.min_p) {
    // A little low, since `weight` has the last word.
    if (min_p_ > 0) floor_ = floor_at(0.01F - __logf(min_p_));
  }

  // min_p and top_k both keep the best tokens, so their order does not matter.
  __device__ __forceinline__ void keep_top_k(int count) {
    const auto entry = [&](int, float logit) {
      return Entry{order_key(logit), weight(logit) > 0 ? 1U : 0U};
    };
    raise_floor(logits_.select(fmaxf(floor_, logits_.floor_of(count)), entry,
                               [=](Weight seen) { return min(seen, static_cast<Weight>(count)); }));
  }

  __device__ __forceinline__ void keep_top_p(float share) {
    const auto part_of = [=](Weight total) {
      return max(static_cast<Weight>(ceil(static_cast<double>(total) * share)), Weight{1});
    };
    const Weight goal = filtered() ? 0 : part_of(across_block(own_run_weight(), Sum{}));
    const auto entry = [&](int, float logit) { return Entry{order_key(logit), weight(logit)}; };
    raise_floor(logits_.select(goal > 0 ? floor_holding(goal) : floor_, entry, [=](Weight seen) {
      return min(goal > 0 ? goal : part_of(seen), seen);
    }));
  }

  /// Finds the run that holds the goal, and then the token.
  __device__ __forceinline__ int draw(double uniform) const {
    SampleShared& shared = sample_shared();
    shared.bins[Logits::own_run()] = Bin::of(own_run_weight());
    __syncthreads();
    const Weight of_run = shared.bins[thread_index()].total();
    const RunningSum before = sum_before(of_run);
    const Weight goal =
        min(static_cast<Weight>(uniform * static_cast<double>(before.total)), before.total - 1);
    if (goal >= before.own && goal - before.own < of_run) {
      shared.cut = {.key = static_cast<uint32_t>(thread_index()), .above = goal - before.own};
    }
    __syncthreads();
    return draw_in(static_cast<int>(shared.cut.key), shared.cut.above);
  }

 private:
  __device__ bool filtered() const { return floor_ > -kInfinity; }
  __device__ float likelihood(float logit) const { return __expf((logit - largest_) * coldness_); }
  /// The logit of a token that is less likely than the best by this power of e.
  __device__ float floor_at(float gap) const { return largest_ - __fdividef(gap, coldness_); }

  /// The best token's is 2^40, which leaves room to add up 2^23 tokens.
  __device__ __forceinline__ Weight weight(float logit) const {
    const float ratio = likelihood(logit);
    return logit >= floor_ && ratio >= min_p_ ? static_cast<Weight>(ratio * 0x1p40F) : 0;
  }

  /// Until a filter has cut into the runs, their summaries have their weights.
  __device__ __forceinline__ Weight own_run_weight() const {
    if (!filtered()) {
      const Run& run = logits_.own;
      if (weight(run.largest) == 0) return 0;
      return static_cast<Weight>(likelihood(run.largest) * run.sum * 0x1p40F);
    }
    Weight own = 0;
    logits_.for_runs(floor_, [&](int run) {
      Weight sum = 0;
      logits_.runs.for_run(run, [&](int, float logit) { sum += weight(logit); });
      sum = warp_reduce(sum, Sum{});
      if (run == Logits::own_run()) own = sum;
    });
    return own;
  }

  /// A floor with at least this weight above it. Trying a high one reads few runs.
  __device__ __forceinline__ float floor_holding(Weight goal) const {
#pragma unroll 1
    for (int gap = 3; gap <= 24; gap *= 2) {
      const float floor = floor_at(static_cast<float>(gap));
      if (logits_.sum<Weight>(floor, [&](float logit) { return weight(logit); }) >= goal) {
        return floor;
      }
    }
    return floor_;
  }

  /// Each lane weighs a stretch of the run, and then all walk through the one with the goal.
  __device__ __forceinline__ int draw_in(int run, Weight goal) const {
    const RunsOfLogits& runs = logits_.runs;
    const int stretch = runs.run_tokens / kWarpSize;
    const int start = run * runs.run_tokens + lane_index() * stretch;
    Weight own = 0;
#pragma unroll 4
    for (int token = start; token < min(start + stretch, runs.count); ++token) {
      own += weight(runs.data[token]);
    }
    const Weight through = warp_running_sum(own);
    // A summary may be a rounding error above its run's weight.
    goal = min(goal, __shfl_sync(kWholeWarp, through, kWarpSize - 1) - 1);
    const int lane = first_lane(through > goal);
    int token = __shfl_sync(kWholeWarp, start, lane);
#pragma unroll 1
    for (Weight sum = __shfl_sync(kWholeWarp, through - own, lane);; ++token) {
      sum += weight(runs.data[token]);
      if (sum > goal) return token;
    }
  }

  __device__ void raise_floor(const Cut& cut) { floor_ = logit_of(cut.key); }

  Logits logits_;
  float largest_;
  float coldness_;
  float min_p_;
  float floor_ = -kInfinity;
};

__device__ __forceinline__ bool is_usable(float largest) { return fabsf(largest) < kInfinity; }

__device__ __forceinline__ int choose(const RowTask& task, const Logits& logits) {
  const SampleRow& row = task.row;
  const float largest = logits.largest();
  if (!is_usable(largest)) return kNoToken;
  if (row.temperature == 0) return logits.first_to_reach(largest);
  Candidates candidates(logits, largest, task);
  if (row.top_k > 0 && row.top_k < logits.runs.count) candidates.keep_top_k(row.top_k);
  if (row.top_p < 1) candidates.keep_top_p(row.top_p);
  return candidates.draw(static_cast<double>(row.noise >> 11) * 0x1p-53);
}

__global__ void __launch_bounds__(kSampleThreads)
    sample_kernel(const __grid_constant__ SampleParams params) {
  const SampleArgs& args = params.args;
  const RowTask task(params, static_cast<int>(blockIdx.x));
  const SampleRow& row = task.row;
  RunSummary own;
  if (Logits::own_run() < params.runs) own = task.summary(Logits::own_run());
  const float largest = across_block(own.raw.largest, Largest{});

  ScoredToken chosen{.token = is_usable(largest) ? row.forced_token : kNoToken};
  if (is_usable(largest) && task.chooses()) {
    chosen.token = choose(task, {task.changed(), own.changed});
  }
  const bool scored = chosen.token != kNoToken && row.top_count >= 0;
  if (scored) {
    const Logits logits{task.raw(), own.raw};
    const Normaliser normaliser(own.raw, largest);
    const float logit = logits.runs.data[chosen.token];
    chosen.logprob = normaliser.logprob(logit);
    chosen.rank = 1 + logits.sum<int>(logit, [=](float other) { return other > logit ? 1 : 0; });
    if (row.top_count > 0) {
      TopTokens(args.top + row.first_top, row.top_count).fill(logits, normaliser);
    }
  }
  if (thread_index() != 0) return;
  const int index = params.first_row + task.place;
  args.tokens[index] = args.chosen[index].token = chosen.token;
  if (scored) args.chosen[index] = chosen;
}

}  // namespace

void sample_with(const SampleArgs& args, const SampleTables* tables, const Queue& queue) {
  if (args.count == 0) return;
  const int vocabulary = std::max(args.vocabulary, 1);
  SampleParams params{.args = args, .tables = tables};
  params.run_tokens = round_up(ceil_div(vocabulary, kSampleThreads), kRunBatch * kWarpSize);
  params.runs = ceil_div(vocabulary, params.run_tokens);
  const size_t row_bytes = params.runs * sizeof(RunSummary) + vocabulary * sizeof(float);
  const auto rows_at_once =
      static_cast<int>(std::clamp<size_t>(queue.scratch_bytes() / row_bytes, 1, args.count));
  const Buffer scratch = queue.scratch(rows_at_once * row_bytes);
  params.summaries = reinterpret_cast<RunSummary*>(scratch.get());
  params.copies = reinterpret_cast<float*>(params.summaries + rows_at_once * params.runs);
  for (; params.first_row < args.count; params.first_row += rows_at_once) {
    const int rows = std::min(rows_at_once, args.count - params.first_row);
    summarise_runs(params, rows, queue.stream());
    launch(sample_kernel, {dim3(rows), kSampleThreads, sizeof(SampleShared)}, queue.stream(),
           params);
  }
}

void sample(const SampleArgs& args, const Queue& queue) { sample_with(args, nullptr, queue); }

}  // namespace lockstep::cuda
