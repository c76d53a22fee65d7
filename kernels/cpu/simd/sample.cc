// Sampling without sorting. Every filter keeps the tokens from some floor up, and selection finds
// that floor. One thread takes a whole row, so the result depends on nothing else.

#include <algorithm>
#include <cmath>
#include <span>

#include "core/arithmetic.h"
#include "kernels/cpu/simd/kernels.h"
#include "kernels/cpu/simd/sample_share.h"
#include "kernels/sample_rules.h"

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

/// What a row's settings leave of its logits.
struct Kept {
  Row row;
  float coldness = 1;  ///< One over the temperature.
  float floor = kLowest;

  Likelihood likelihood() const { return {row.largest, coldness}; }
  /// The log of a likelihood, with that of the largest as 1.
  double scaled(double logit) const { return (logit - row.largest) * coldness; }
};

Kept filter(const Row& row, const SampleRow& settings, const Scratch& scratch) {
  const float largest = row.largest;
  if (settings.temperature == 0 || !std::isfinite(largest)) return {row};
  Kept kept{row, std::min(1 / settings.temperature, -kLowest)};
  float& floor = kept.floor;
  if (settings.min_p > 0) {
    floor = std::clamp(largest + settings.temperature * std::log(settings.min_p), kLowest, largest);
  }
  if (settings.top_k > 0 && settings.top_k < std::ssize(row.logits)) {
    floor = floor_for_count(row, floor, settings.top_k, scratch.selection);
  }
  if (settings.top_p < 1) {
    const Recorded recorded{row.logits.data(), scratch.weights};
    floor = ShareSearch(row, floor, settings.top_p, kept.likelihood(), recorded, scratch.selection)
                .find();
  }
  return kept;
}

/// Finds the kept token with the largest sum of scaled logit and noise. The likeliest token and the
/// groups' leaders set a mark, and only the groups that could beat it are read.
class Draw {
 public:
  Draw(const Kept& kept, uint64_t noise, int likeliest)
      : kept_(kept),
        noise_(noise),
        winner_(likeliest),
        mark_(NoiseGroup(noise, likeliest).noise<double>(likeliest)) {}

  /// `hopes` has room for the row.
  int32_t find(float* hopes) {
    const auto size = static_cast<int>(kept_.row.logits.size());
    for (int first = 0; first < size; first += kStretch) {
      const float peak = kept_.row.peaks[first / kRun];
      float& hope = hopes[first / kStretch] = -kInfinity;
      if (peak < kept_.floor) continue;
      const NoiseGroup group(noise_, first);
      hope = static_cast<float>(kept_.scaled(peak) + group.ceiling());
      const int leader = group.leader();
      if (hope >= mark_ && leader < size && kept_.row.logits[leader] >= kept_.floor) {
        enter(group, leader);
      }
    }
    for (int first = 0; first < size; first += kStretch) {
      if (hopes[first / kStretch] >= mark_) search(first, std::min(first + kStretch, size));
    }
    return winner_;
  }

 private:
  /// Lies within one run and one group.
  static constexpr int kStretch = std::min<int>(kRun, NoiseGroup::kTokens);

  void search(int first, int end) {
    const NoiseGroup group(noise_, first);
    const double needed = mark_ - group.ceiling();
    // A float32 that rounds up still lets every float32 through that the exact bound does.
    const auto least = static_cast<float>(
        std::max<double>(kept_.floor, kept_.row.largest + needed / kept_.coldness));
    for_each_vector(kept_.row.logits.subspan(first, end - first), kNan, [&](Floats x) {
      if (!hn::AllFalse(kFloats, x >= splat(least))) {
        for (int token = first; token < std::min(first + kLanes, end); ++token) {
          if (kept_.row.logits[token] >= least) enter(group, token);
        }
      }
      first += kLanes;
    });
  }

  void enter(const NoiseGroup& group, int token) {
    const double scaled = kept_.scaled(kept_.row.logits[token]);
    if (scaled + group.ceiling(token) < mark_) return;
    if (const double sum = scaled + group.noise<double>(token); sum > mark_) {
      mark_ = sum;
      winner_ = token;
    }
  }

  const Kept& kept_;
  uint64_t noise_;
  int32_t winner_;
  double mark_;
};

int32_t choose(const Kept& kept, const SampleRow& settings, float* scratch) {
  if (!std::isfinite(kept.row.largest)) return kNoToken;
  const auto likeliest = static_cast<int32_t>(find_at_least(kept.row, kept.row.largest));
  return settings.temperature == 0 ? likeliest
                                   : Draw(kept, settings.noise, likeliest).find(scratch);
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

void score(const Kept& kept, ScoredToken& chosen, std::span<ScoredToken> top, float* scratch) {
  const Row& row = kept.row;
  const double log_total = std::log(weight_from(row, kept.floor, kept.likelihood()));
  const auto logprob = [&](float logit) {
    return logit < kept.floor ? -kInfinity : static_cast<float>(kept.scaled(logit) - log_total);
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
  const bool scores_own = scored && row.processed == 0;
  const Row surveyed = survey(logits, scratch.peaks);
  Kept kept{surveyed};
  int32_t token = row.forced_token;
  if (!std::isfinite(surveyed.largest)) {
    token = kNoToken;
  } else if (token < 0) {
    if (row.adjustment_count > 0 || row.pending >= 0 || row.first_mask >= 0) {
      float* changed = scores_own ? scratch.copy : own;
      if (row.first_mask >= 0) {
        apply_mask(logits, args.masks + row.first_mask, changed);
      } else if (scores_own) {
        std::ranges::copy(logits, changed);
      }
      adjust(args, row, changed);
      kept.row = survey({changed, logits.size()}, scratch.adjusted_peaks);
    }
    kept = filter(kept.row, row, scratch);
    token = choose(kept, row, scratch.selection);
  }
  args.tokens[index] = token;
  args.chosen[index] = {.token = token};
  if (!scored) return;
  const std::span top(args.top + row.first_top, row.top_count);
  if (token == kNoToken) {
    std::ranges::fill(top, ScoredToken{.token = kNoToken});
  } else if (scores_own || row.forced_token < 0) {
    score(scores_own ? Kept{surveyed} : kept, args.chosen[index], top, scratch.selection);
  } else {
    args.chosen[index] = listed_beside_forced(token, 0);
    for (int i = 0; i < row.top_count; ++i) top[i] = listed_beside_forced(token, i);
  }
}

}  // namespace

void sample(Context& context, const SampleArgs& args) {
  const size_t row = round_up(args.vocabulary + kLanes, kCacheLine);
  const size_t runs = round_up(ceil_div(row, kRun), kCacheLine);
  const size_t pitch = 3 * row + 2 * runs;
  auto* memory = context.workspace.reserve<float>(pitch * context.pool.size());
  context.pool.run(args.count, [&](int index, int thread) {
    float* own = memory + pitch * thread;
    float* by_run = own + 3 * row;
    sample_row(args, index, {own, own + row, own + 2 * row, by_run, by_run + runs});
  });
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
