// Sampling without sorting. Every filter keeps the tokens from some floor up, and selection finds
// that floor. One thread takes a whole row, so the result depends on nothing else.

#include <algorithm>
#include <cmath>
#include <span>

#include "core/arithmetic.h"
#include "kernels/cpu/simd/kernels.h"
#include "kernels/cpu/simd/sample_share.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {
namespace {

using namespace selection;

constexpr float kLowest = std::numeric_limits<float>::lowest();

/// One thread's memory.
struct Scratch {
  // A row and one more vector each.
  float* selection = nullptr;
  float* copy = nullptr;
  float* weights = nullptr;
  // A number for each run.
  float* peaks = nullptr;
  float* adjusted_peaks = nullptr;
  float* sums = nullptr;
};

/// The first token from `first` on whose logit is at least `floor`, or the size.
size_t find_at_least(const Row& row, float floor, size_t first = 0) {
  const Logits logits = row.logits;
  while (first + kLanes <= logits.size()) {
    if (row.peaks[first / kRun] < floor) {
      first = std::min(round_up(first + 1, kRun), logits.size());
    } else if (hn::AllFalse(kFloats, load(&logits[first]) >= splat(floor))) {
      first += kLanes;
    } else {
      break;
    }
  }
  while (first < logits.size() && logits[first] < floor) ++first;
  return first;
}

/// The first weight at which the running sum exceeds `left`, which becomes what is left of it
/// there. Should rounding leave some over, the last weight above 0 takes it.
size_t spend(std::span<const float> weights, double& left) {
  size_t found = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (weights[i] > 0) found = i;
    if (weights[i] > left) return found;
    left -= weights[i];
  }
  left = kInfinity;
  return found;
}

/// The first token from `floor` up at which the running share exceeds `uniform`.
template <typename Weigh>
int32_t draw(const Row& row, float floor, Weigh weigh, double uniform, float* sums) {
  double left = uniform * weight_from(row, floor, weigh, sums);
  const size_t run = spend({sums, row.peaks.size()}, left);
  float weights[kRun];
  float* end = weights;
  for_each_weight(run_at(row.logits, run), floor, weigh, [&](Floats vector) {
    store(vector, end);
    end += kLanes;
  });
  return static_cast<int32_t>(run * kRun + spend({weights, end}, left));
}

int32_t choose(const Row& row, const SampleRow& settings, const Scratch& scratch) {
  const float largest = row.largest;
  if (!std::isfinite(largest)) return kNoToken;
  if (settings.temperature == 0) return static_cast<int32_t>(find_at_least(row, largest));
  const Likelihood likelihood{largest, std::min(1 / settings.temperature, -kLowest)};
  const double uniform = static_cast<double>(settings.noise >> 11) * 0x1p-53;
  float floor = kLowest;
  if (settings.min_p > 0) {
    floor = std::clamp(largest + settings.temperature * std::log(settings.min_p), kLowest, largest);
  }
  if (settings.top_k > 0 && settings.top_k < std::ssize(row.logits)) {
    floor = floor_for_count(row, floor, settings.top_k, scratch.selection);
  }
  if (settings.top_p >= 1) return draw(row, floor, likelihood, uniform, scratch.sums);
  const Recorded recorded{row.logits.data(), scratch.weights};
  floor = ShareSearch(row, floor, settings.top_p, likelihood, recorded, scratch.selection).find();
  return draw(row, floor, recorded, uniform, scratch.sums);
}

/// Copies the logits, with minus infinity for those left out. `to` may be where they are.
void apply_mask(Logits logits, const uint32_t* mask, float* to) {
  const Words lanes = word(1) << hn::Iota(kWords, 0);
  size_t i = 0;
  for (; i + kLanes <= logits.size(); i += kLanes) {
    const auto allowed = hn::RebindMask(kFloats, hn::TestBit(word(mask[i / 32] >> i % 32), lanes));
    store(hn::IfThenElse(allowed, load(&logits[i]), splat(-kInfinity)), to + i);
  }
  for (; i < logits.size(); ++i) to[i] = (mask[i / 32] >> i % 32 & 1) != 0 ? logits[i] : -kInfinity;
}

void adjust(const SampleArgs& args, const SampleRow& row, float* logits) {
  const auto apply = [&](const TokenAdjustment& adjustment) {
    float logit = logits[adjustment.token] + adjustment.bias;
    if (adjustment.generated > 0 || adjustment.in_prompt != 0) {
      logit = logit > 0 ? logit / row.repetition_penalty : logit * row.repetition_penalty;
    }
    logit -= row.frequency_penalty * static_cast<float>(adjustment.generated);
    logits[adjustment.token] = adjustment.generated > 0 ? logit - row.presence_penalty : logit;
  };
  int32_t pending = row.pending >= 0 ? args.previous_tokens[row.pending] : kNoToken;
  for (int i = 0; i < row.adjustment_count; ++i) {
    TokenAdjustment adjustment = args.adjustments[row.first_adjustment + i];
    if (adjustment.token == pending) {
      ++adjustment.generated;
      pending = kNoToken;
    }
    apply(adjustment);
  }
  if (pending != kNoToken) apply({.token = pending, .generated = 1});
}

/// Fills `top` with the best tokens, and their logits in place of log-probabilities.
void list_best(const Row& row, std::span<ScoredToken> top, float* scratch) {
  if (top.empty()) return;
  const float floor = floor_for_count(row, -kInfinity, top.size(), scratch);
  auto ties = std::ssize(top) - static_cast<int>(weight_from(row, just_above(floor), Count{}));
  size_t token = 0;
  for (size_t listed = 0; listed < top.size(); ++token) {
    token = find_at_least(row, floor, token);
    if (row.logits[token] > floor || ties-- > 0) {
      top[listed++] = {static_cast<int32_t>(token), row.logits[token]};
    }
  }
  std::ranges::sort(top, [](const ScoredToken& a, const ScoredToken& b) {
    return a.logprob != b.logprob ? a.logprob > b.logprob : a.token < b.token;
  });
  for (size_t i = 0; i < top.size(); ++i) {
    const bool tied = i > 0 && top[i].logprob == top[i - 1].logprob;
    top[i].rank = tied ? top[i - 1].rank : static_cast<int32_t>(i + 1);
  }
}

void score(const Row& row, ScoredToken& chosen, std::span<ScoredToken> top, float* scratch) {
  const double log_total = std::log(weight_from(row, kLowest, Likelihood{row.largest}));
  const auto logprob = [&](double logit) {
    return static_cast<float>(logit - row.largest - log_total);
  };
  const float logit = row.logits[chosen.token];
  chosen.logprob = logprob(logit);
  chosen.rank = 1 + static_cast<int32_t>(weight_from(row, just_above(logit), Count{}));
  list_best(row, top, scratch);
  for (ScoredToken& entry : top) entry.logprob = logprob(entry.logprob);
}

void sample_row(const SampleArgs& args, int index, const Scratch& scratch) {
  const SampleRow& row = args.rows[index];
  float* own = args.logits + index * args.stride;
  const Logits logits(own, args.vocabulary);
  const bool scored = row.top_count >= 0;
  const Row surveyed = survey(logits, scratch.peaks);
  int32_t token = row.forced_token;
  if (!std::isfinite(surveyed.largest)) {
    token = kNoToken;
  } else if (token < 0 && row.adjustment_count == 0 && row.pending < 0 && row.first_mask < 0) {
    token = choose(surveyed, row, scratch);
  } else if (token < 0) {
    float* changed = scored ? scratch.copy : own;
    if (row.first_mask >= 0) {
      apply_mask(logits, args.masks + row.first_mask, changed);
    } else if (scored) {
      std::ranges::copy(logits, changed);
    }
    adjust(args, row, changed);
    token = choose(survey({changed, logits.size()}, scratch.adjusted_peaks), row, scratch);
  }
  args.tokens[index] = token;
  args.chosen[index] = {.token = token};
  if (!scored) return;
  const std::span top(args.top + row.first_top, row.top_count);
  if (token == kNoToken) {
    std::ranges::fill(top, ScoredToken{.token = kNoToken});
  } else {
    score(surveyed, args.chosen[index], top, scratch.selection);
  }
}

}  // namespace

void sample(Context& context, const SampleArgs& args) {
  const size_t row = round_up(args.vocabulary + kLanes, kCacheLine);
  const size_t runs = round_up(ceil_div(row, kRun), kCacheLine);
  const size_t pitch = 3 * row + 3 * runs;
  auto* memory = context.workspace.reserve<float>(pitch * context.pool.size());
  context.pool.run(args.count, [&](int index, int thread) {
    float* own = memory + pitch * thread;
    float* by_run = own + 3 * row;
    sample_row(args, index,
               {own, own + row, own + 2 * row, by_run, by_run + runs, by_run + 2 * runs});
  });
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
