// A block for each row of logits.

#include <algorithm>

#include "kernels/cuda/operations.h"
#include "kernels/cuda/sampling/top_tokens.cuh"

namespace lockstep::cuda {
namespace {

struct SampleParams {
  SampleArgs args;
  int first_row = 0;
  float* copies = nullptr;  ///< [blocks, vocabulary]
};

__device__ __forceinline__ float adjusted(float logit, const SampleRow& row,
                                          const TokenAdjustment& adjustment) {
  logit += adjustment.bias;
  if (adjustment.generated > 0 || adjustment.in_prompt != 0) {
    logit = logit > 0 ? logit / row.repetition_penalty : logit * row.repetition_penalty;
  }
  logit -= row.frequency_penalty * static_cast<float>(adjustment.generated);
  return adjustment.generated > 0 ? logit - row.presence_penalty : logit;
}

/// Applies the biases and penalties.
__device__ __forceinline__ void adjust(const SampleParams& params, const SampleRow& row,
                                       const Logits& logits) {
  const int pending = row.pending < 0 ? kNoToken : params.args.previous_tokens[row.pending];
  bool listed = false;
  for (int i = thread_index(); i < row.adjustment_count; i += kSampleThreads) {
    TokenAdjustment adjustment = params.args.adjustments[row.first_adjustment + i];
    if (adjustment.token == pending) {
      listed = true;
      ++adjustment.generated;
    }
    logits.data[adjustment.token] = adjusted(logits.data[adjustment.token], row, adjustment);
  }
  if (__syncthreads_or(listed) == 0 && pending >= 0 && thread_index() == 0) {
    logits.data[pending] = adjusted(logits.data[pending], row, {.generated = 1});
  }
  __syncthreads();
}

/// The tokens that are still kept, with their likelihoods. Each filter only raises a floor.
class Candidates {
 public:
  __device__ Candidates(const Logits& logits, float largest, const SampleRow& row)
      : logits_(logits),
        largest_(largest),
        // Clamped, since 0 times infinity would spoil the best token's weight.
        coldness_(fminf(1 / row.temperature, 1e38F)),
        min_p_(row.min_p) {}

  // min_p and top_k both keep a run from the top, so their order does not matter.
  __device__ __forceinline__ void keep_top_k(int count, const Best& own_best) {
    const float floor = own_best.floor_of_block(count);
    const auto entry = [&](int, float logit) {
      return Entry{logit < floor ? 0 : order_key(logit), weight(logit) > 0 ? 1U : 0U};
    };
    raise_floor(logits_.select(
        entry, [=](Weight total) { return min(total, static_cast<Weight>(count)); }));
  }

  __device__ __forceinline__ void keep_top_p(float share) {
    // A whole row of these would not make up what is left out, even beside the best token alone.
    const auto slight =
        static_cast<Weight>((1 - share) * 0x1p39F / static_cast<float>(logits_.count));
    const auto entry = [&](int, float logit) {
      const Weight own = weight(logit);
      return Entry{own < slight ? 0 : order_key(logit), own};
    };
    raise_floor(logits_.select(entry, [=](Weight total) {
      const auto goal = static_cast<Weight>(ceil(static_cast<double>(total) * share));
      return min(max(goal, Weight{1}), total);
    }));
  }

  /// Each round gives each warp a run of the tokens, and goes on into the run that holds the goal.
  __device__ __forceinline__ int draw(double uniform) const {
    Weight* per_warp = sample_shared().per_warp;
    Weight goal = 0;
    int first = 0;
#pragma unroll 1
    for (int count = logits_.count; count > 1;) {
      const int run = (count + kSampleWarps - 1) / kSampleWarps;
      const int start = first + warp_index() * run;
      Weight own = 0;
      logits_.for_range<kWarpSize>(start, min(start + run, first + count),
                                   [&](int, float logit) { own += weight(logit); });
      own = warp_reduce(own, Sum{});
      if (lane_index() == 0) per_warp[warp_index()] = own;
      __syncthreads();
      const Weight of_run = per_warp[lane_index()];
      __syncthreads();
      const Weight through = warp_running_sum(of_run);
      if (count == logits_.count) {
        const Weight total = __shfl_sync(kWholeWarp, through, kWarpSize - 1);
        goal = min(static_cast<Weight>(uniform * static_cast<double>(total)), total - 1);
      }
      const int chosen = first_lane(through > goal);
      goal -= __shfl_sync(kWholeWarp, through - of_run, chosen);
      first += chosen * run;
      count = min(run, count - chosen * run);
    }
    return first;
  }

 private:
  /// The best token's is 2^40, which leaves room to add up 2^23 tokens.
  __device__ __forceinline__ Weight weight(float logit) const {
    const float ratio = __expf((logit - largest_) * coldness_);
    return logit >= floor_ && ratio >= min_p_ ? static_cast<Weight>(ratio * 0x1p40F) : 0;
  }

  __device__ void raise_floor(const Cut& cut) { floor_ = logit_of(cut.key); }

  Logits logits_;
  float largest_;
  float coldness_;
  float min_p_;
  float floor_ = -kInfinity;
};

__device__ __forceinline__ bool is_usable(const Best& best) {
  return fabsf(best.logit) < kInfinity;
}

__device__ __forceinline__ int choose(const SampleRow& row, const Logits& logits,
                                      const Best& own_best, const Best& best) {
  if (!is_usable(best)) return kNoToken;
  if (row.temperature == 0) return best.token;
  Candidates candidates(logits, best.logit, row);
  if (row.top_k > 0 && row.top_k < logits.count) candidates.keep_top_k(row.top_k, own_best);
  if (row.top_p < 1) candidates.keep_top_p(row.top_p);
  return candidates.draw(row.uniform);
}

__global__ void __launch_bounds__(kSampleThreads)
    sample_kernel(const __grid_constant__ SampleParams params) {
  const SampleArgs& args = params.args;
  const int index = params.first_row + static_cast<int>(blockIdx.x);
  const SampleRow& row = args.rows[index];
  const Logits logits{args.logits + index * args.stride, args.vocabulary};

  const bool chooses = row.forced_token < 0;
  const bool adjusts = chooses && (row.adjustment_count > 0 || row.pending >= 0);
  const bool masks = chooses && row.first_mask >= 0;

  // One pass reads the row and masks it: into a copy, if the model's own logits are needed later.
  const bool copies = row.top_count >= 0 && (masks || adjusts);
  Logits changed = logits;
  if (copies) changed.data = params.copies + int64_t{blockIdx.x} * logits.count;
  Best own_best;
  Best own_allowed;
  if (masks || copies) {
    logits.for_each([&](int token, float logit) {
      own_best.see(token, logit);
      const bool allowed =
          !masks || (__ldg(args.masks + row.first_mask + token / 32) >> token % 32 & 1) != 0;
      if (allowed) own_allowed.see(token, logit);
      if (copies || !allowed) changed.data[token] = allowed ? logit : -kInfinity;
    });
  } else {
    own_allowed = own_best = logits.own_best();
  }
  const Best best = own_best.of_block();

  ScoredToken chosen{.token = is_usable(best) ? row.forced_token : kNoToken};
  if (is_usable(best) && chooses) {
    if (adjusts) {
      adjust(params, row, changed);
      own_allowed = changed.own_best();
    }
    chosen.token =
        choose(row, changed, own_allowed, masks || adjusts ? own_allowed.of_block() : best);
  }
  const bool scored = chosen.token != kNoToken && row.top_count >= 0;
  if (scored) {
    const Normaliser normaliser(logits, best.logit);
    const float own = logits.data[chosen.token];
    chosen.logprob = normaliser.logprob(own);
    chosen.rank = 1 + logits.sum<int>([=](float logit) { return logit > own ? 1 : 0; });
    if (row.top_count > 0) {
      TopTokens(args.top + row.first_top, row.top_count).fill(logits, own_best, normaliser);
    }
  }
  if (thread_index() != 0) return;
  args.tokens[index] = args.chosen[index].token = chosen.token;
  if (scored) args.chosen[index] = chosen;
}

}  // namespace

void sample(const SampleArgs& args, const Queue& queue) {
  if (args.count == 0) return;
  const size_t row_bytes = std::max(args.vocabulary, 1) * sizeof(float);
  const auto rows_at_once =
      static_cast<int>(std::clamp<size_t>(queue.scratch_bytes() / row_bytes, 1, args.count));
  const Buffer copies = queue.scratch(rows_at_once * row_bytes);
  for (int first = 0; first < args.count; first += rows_at_once) {
    launch(sample_kernel,
           {.grid = dim3(std::min(rows_at_once, args.count - first)),
            .threads = kSampleThreads,
            .shared_bytes = sizeof(SampleShared)},
           queue.stream(), SampleParams{args, first, reinterpret_cast<float*>(copies.get())});
  }
}

}  // namespace lockstep::cuda
