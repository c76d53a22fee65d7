// A block for each row of logits, which starts from the summaries of the row's runs.

#include <algorithm>

#include "core/arithmetic.h"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/sampling/operations.h"
#include "kernels/cuda/sampling/top_tokens.cuh"
#include "kernels/sample_rules.h"

namespace lockstep::cuda {
namespace {

constexpr float kLowest = -0x1.fffffep127F;

/// Raises a floor, until it has below it the tokens that a row's settings leave out.
class Filter {
 public:
  __device__ Filter(const Logits& logits, Normaliser& kept) : logits_(logits), kept_(kept) {}

  __device__ __forceinline__ void apply(const SampleRow& row) {
    if (row.min_p > 0) {
      const float floor = kept_.largest + row.temperature * logf(row.min_p);
      kept_.floor = fminf(fmaxf(floor, kLowest), kept_.largest);
    }
    if (row.top_k > 0 && row.top_k < logits_.runs.count) keep_top_k(row.top_k);
    if (row.top_p < 1) keep_top_p(row.top_p);
  }

 private:
  __device__ __forceinline__ void keep_top_k(int count) {
    const auto entry = [](int, float logit) { return Entry{order_key(logit), 1}; };
    raise_floor(logits_.select(fmaxf(kept_.floor, logits_.floor_of(count)), entry,
                               [=](Weight seen) { return min(seen, static_cast<Weight>(count)); }));
  }

  __device__ __forceinline__ void keep_top_p(float share) {
    const auto part_of = [=](Weight total) {
      return max(static_cast<Weight>(ceil(static_cast<double>(total) * share)), Weight{1});
    };
    // Until a filter has cut into the runs, their summaries have their weights.
    const Run& own = logits_.own;
    const Weight goal =
        kept_.floor > kLowest ? 0 : part_of(across_block(weight(own.largest, own.sum), Sum{}));
    const auto entry = [&](int, float logit) { return Entry{order_key(logit), weight(logit)}; };
    raise_floor(
        logits_.select(goal > 0 ? floor_holding(goal) : kept_.floor, entry,
                       [=](Weight seen) { return min(goal > 0 ? goal : part_of(seen), seen); }));
  }

  /// The best token's is 2^40, which leaves room to add up 2^23 tokens.
  __device__ __forceinline__ Weight weight(float logit, float times = 1) const {
    return logit >= kept_.floor ? static_cast<Weight>(kept_.likelihood(logit) * times * 0x1p40F)
                                : 0;
  }

  /// A floor with at least this weight above it. Trying a high one reads few runs.
  __device__ __forceinline__ float floor_holding(Weight goal) const {
#pragma unroll 1
    for (int gap = 3; gap <= 24; gap *= 2) {
      const float floor = kept_.largest - __fdividef(static_cast<float>(gap), kept_.coldness);
      if (logits_.sum<Weight>(floor, [&](float logit) { return weight(logit); }) >= goal) {
        return floor;
      }
    }
    return kept_.floor;
  }

  __device__ void raise_floor(const Cut& cut) { kept_.floor = logit_of(cut.key); }

  const Logits& logits_;
  Normaliser& kept_;
};

/// Finds the kept token with the largest sum of scaled logit and noise. The likeliest token and the
/// groups' leaders set a mark, and only the runs that could beat it are read.
class Draw {
 public:
  __device__ Draw(const Logits& logits, const Normaliser& kept, uint64_t noise)
      : logits_(logits), kept_(kept), noise_(noise) {}

  __device__ __forceinline__ int find(int likeliest) {
    enter(NoiseGroup(noise_, likeliest), likeliest);
    const float peak = kept_.scaled(logits_.own.largest);
    float hope = -kInfinity;
    if (logits_.own_reaches(kept_.floor)) {
      for_groups(Logits::own_run(), [&](int /*first*/, const NoiseGroup& group) {
        const float most = peak + group.ceiling();
        hope = fmaxf(hope, most);
        if (most >= mark() && reaches(group.leader(), -kInfinity)) enter(group, group.leader());
      });
    }
    best_ = across_block(best_, Largest{});
    Logits::for_runs(hope >= mark(), [&](int run) {
      for_groups(run, [&](int first, const NoiseGroup& group) { search(first, group); });
    });
    return static_cast<int>(~static_cast<uint32_t>(across_block(best_, Largest{})));
  }

 private:
  static_assert(kRunBatch * kWarpSize == NoiseGroup::kTokens, "a run is whole groups");

  template <typename Visitor>
  __device__ __forceinline__ void for_groups(int run, Visitor visit) const {
    const RunsOfLogits& runs = logits_.runs;
    const int end = min((run + 1) * runs.run_tokens, runs.count);
#pragma unroll 1
    for (int first = run * runs.run_tokens; first < end; first += NoiseGroup::kTokens) {
      visit(first, NoiseGroup(noise_, first));
    }
  }

  /// This lane's tokens of a group that its warp shares.
  __device__ __forceinline__ void search(int first, const NoiseGroup& group) {
    const float needed = mark() - group.ceiling();
    first += lane_index();
    unsigned open = 0;
#pragma unroll
    for (int i = 0; i < kRunBatch; ++i)
      open |= reaches(first + i * kWarpSize, needed) ? 1U << i : 0;
#pragma unroll 1
    for (; open != 0; open &= open - 1) {
      enter(group, first + (__ffs(static_cast<int>(open)) - 1) * kWarpSize);
    }
  }

  __device__ __forceinline__ bool reaches(int token, float needed) const {
    const float logit = token < logits_.runs.count ? logits_.runs.data[token] : -kInfinity;
    return logit >= kept_.floor && kept_.scaled(logit) >= needed;
  }

  __device__ __forceinline__ void enter(const NoiseGroup& group, int token) {
    const float sum = kept_.scaled(logits_.runs.data[token]) + group.noise<float>(token);
    best_ = max(best_, uint64_t{order_key(sum)} << 32 | ~static_cast<uint32_t>(token));
  }

  __device__ float mark() const { return logit_of(static_cast<uint32_t>(best_ >> 32)); }

  const Logits& logits_;
  const Normaliser& kept_;
  uint64_t noise_;
  uint64_t best_ = 0;  ///< The key of the largest sum so far, above the complement of its token.
};

__device__ __forceinline__ bool is_usable(float largest) { return fabsf(largest) < kInfinity; }

/// Leaves in `kept` all but the sum.
__device__ __forceinline__ int choose(const RowTask& task, const Logits& logits, Normaliser& kept) {
  const SampleRow& row = task.row;
  kept = {logits.largest(), task.coldness(), kLowest};
  if (!is_usable(kept.largest)) return kNoToken;
  if (row.temperature != 0) Filter(logits, kept).apply(row);
  const int likeliest = logits.first_to_reach(kept.largest);
  return row.temperature == 0 ? likeliest : Draw(logits, kept, row.noise).find(likeliest);
}

__device__ __forceinline__ void score(const Logits& logits, Normaliser kept, const TopTokens& top,
                                      ScoredToken& chosen) {
  kept.log_sum =
      logf(kept.floor > kLowest
               ? logits.sum<float>(kept.floor, [&](float logit) { return kept.likelihood(logit); })
               : across_block(logits.own.sum * kept.likelihood(logits.own.largest), Sum{}));
  const float logit = logits.runs.data[chosen.token];
  chosen.logprob = kept.logprob(logit);
  chosen.rank = 1 + logits.sum<int>(logit, [=](float other) { return other > logit ? 1 : 0; });
  top.fill(logits, kept);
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
  Normaliser kept;
  if (is_usable(largest) && task.chooses()) {
    chosen.token = choose(task, {task.changed(), own.changed}, kept);
  }
  const bool scored = chosen.token != kNoToken && row.top_count >= 0;
  if (scored && (task.scores_own() || task.chooses())) {
    if (task.scores_own()) kept = {largest};
    // Changed logits that are scored have no copy.
    score({task.raw(), task.scores_own() ? own.raw : own.changed}, kept,
          TopTokens(args.top + row.first_top, row.top_count), chosen);
  } else if (scored) {
    for (int i = thread_index(); i < row.top_count; i += kSampleThreads) {
      args.top[row.first_top + i] = listed_beside_forced(chosen.token, i);
    }
    chosen = listed_beside_forced(chosen.token, 0);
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
