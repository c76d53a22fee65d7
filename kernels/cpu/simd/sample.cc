// Sampling without sorting. Every filter keeps the logits from some floor up, and selection finds
// that floor in a few vector passes.

#include <algorithm>
#include <cmath>
#include <span>

#include "core/arithmetic.h"
#include "kernels/cpu/simd/kernels.h"
#include "kernels/cpu/simd/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {
namespace {

using Logits = std::span<const float>;

constexpr float kLowest = std::numeric_limits<float>::lowest();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
/// Sums are float32 within a run of this many logits, and float64 across runs.
constexpr size_t kRun = 32 * kLanes;

/// Calls `visit` on each vector. The last is filled up with `filler`; NaN fails every comparison.
template <typename Visitor>
HWY_INLINE void for_each_vector(Logits logits, float filler, const Visitor& visit) {
  size_t i = 0;
  for (; i + kLanes <= logits.size(); i += kLanes) visit(load(&logits[i]));
  if (i == logits.size()) return;
  float tail[kLanes];
  std::fill(std::copy(logits.begin() + i, logits.end(), tail), tail + kLanes, filler);
  visit(load(tail));
}

Logits run_at(Logits logits, size_t first) {
  return logits.subspan(first, std::min(kRun, logits.size() - first));
}

/// The largest logit, or NaN if any is NaN or plus infinity.
float largest_of(Logits logits) {
  Floats largest = splat(-kInfinity);
  auto usable = hn::FirstN(kFloats, kLanes);
  for_each_vector(logits, -kInfinity, [&](Floats x) {
    largest = hn::Max(largest, x);
    usable = hn::And(usable, x < splat(kInfinity));
  });
  return hn::AllTrue(kFloats, usable) ? max_of(largest) : kNan;
}

/// The first token from `first` on whose logit is at least `floor`, or the size.
size_t find_at_least(Logits logits, float floor, size_t first = 0) {
  while (first + kLanes <= logits.size() &&
         hn::AllFalse(kFloats, load(&logits[first]) >= splat(floor))) {
    first += kLanes;
  }
  while (first < logits.size() && logits[first] < floor) ++first;
  return first;
}

// The two ways to weigh a logit.
struct Count {
  HWY_INLINE Floats operator()(Floats /*logits*/) const { return splat(1); }
};

struct Likelihood {
  float largest = 0;
  float coldness = 1;  ///< One over the temperature.
  HWY_INLINE Floats operator()(Floats logits) const {
    return exponential((logits - splat(largest)) * splat(coldness));
  }
};

/// The weight of the logits that are at least `floor`.
template <typename Weigh>
double weight_from(Logits logits, float floor, Weigh weigh) {
  double total = 0;
  for (size_t first = 0; first < logits.size(); first += kRun) {
    Floats sum = splat(0);
    for_each_vector(run_at(logits, first), kNan,
                    [&](Floats x) { sum += hn::IfThenElseZero(x >= splat(floor), weigh(x)); });
    total += sum_of(sum);
  }
  return total;
}

float just_above(float logit) { return std::nextafter(logit, kInfinity); }

/// Moves the chosen lanes to the front. Highway's own, for 8 lanes, builds a table on each call.
template <typename Mask>
HWY_INLINE Floats compress(Floats x, Mask chosen) {
  if constexpr (kLanes == 8) {
    // For each set of lanes, their numbers, four bits each.
    static constexpr auto kOrders = [] {
      std::array<uint32_t, 256> orders{};
      for (uint32_t set = 0; set < orders.size(); ++set) {
        for (int lane = 7; lane >= 0; --lane) {
          if ((set >> lane & 1) != 0) orders[set] = orders[set] << 4 | lane;
        }
      }
      return orders;
    }();
    uint8_t set[8];
    hn::StoreMaskBits(kFloats, chosen, set);
    const Words lanes = word(kOrders[set[0]]) >> hn::ShiftLeft<2>(hn::Iota(kWords, 0)) & word(7);
    return hn::TableLookupLanes(x, hn::IndicesFromVec(kFloats, lanes));
  } else {
    return hn::Compress(x, chosen);
  }
}

/// Copies the logits in [floor, ceiling) to `to`, which may be where they are.
Logits keep_between(Logits logits, float floor, float ceiling, float* to) {
  size_t kept = 0;
  for_each_vector(logits, kNan, [&](Floats x) {
    const auto inside = hn::And(x >= splat(floor), x < splat(ceiling));
    store(compress(x, inside), to + kept);
    kept += hn::CountTrue(kFloats, inside);
  });
  return {to, kept};
}

/// The median of a few logits from scattered places.
float choose_pivot(Logits logits) {
  std::array<float, 9> picks{};
  for (size_t i = 0; i < picks.size(); ++i) picks[i] = logits[(i * 2654435761U) % logits.size()];
  std::ranges::sort(picks);
  return picks[picks.size() / 2];
}

/// The highest floor, from `floor` up, at which the logits that reach it weigh at least `wanted`.
template <typename Weigh>
float raise_floor(Logits logits, float floor, double wanted, Weigh weigh, float* scratch) {
  Logits open = keep_between(logits, floor, kInfinity, scratch);
  double above = 0;  // The weight of what is known to stay, above the open logits.
  while (!open.empty()) {
    const float pivot = choose_pivot(open);
    const double weight = above + weight_from(open, pivot, weigh);
    if (weight >= wanted) {
      floor = pivot;
      open = keep_between(open, just_above(pivot), kInfinity, scratch);
    } else {
      above = weight;
      open = keep_between(open, -kInfinity, pivot, scratch);
    }
  }
  return floor;
}

/// The first token from `floor` up at which the running share exceeds `uniform`.
int32_t draw(Logits logits, float floor, Likelihood likelihood, double uniform) {
  double left = uniform * weight_from(logits, floor, likelihood);
  // Should rounding leave some over, the last token with any weight takes it.
  const auto find = [&](Logits range, size_t step) {
    size_t found = 0;
    for (size_t first = 0; first < range.size(); first += step) {
      const Logits part = range.subspan(first, std::min(step, range.size() - first));
      const double weight = weight_from(part, floor, likelihood);
      if (weight > 0) found = first;
      if (weight > left) return found;
      left -= weight;
    }
    left = kInfinity;
    return found;
  };
  const size_t run = find(logits, kRun);
  return static_cast<int32_t>(run + find(run_at(logits, run), 1));
}

int32_t choose(Logits logits, float largest, const SampleRow& row, float* scratch) {
  if (!std::isfinite(largest)) return kNoToken;
  if (row.temperature == 0) return static_cast<int32_t>(find_at_least(logits, largest));
  const Likelihood likelihood{largest, std::min(1 / row.temperature, -kLowest)};
  float floor = kLowest;
  if (row.min_p > 0) {
    floor = std::clamp(largest + row.temperature * std::log(row.min_p), kLowest, largest);
  }
  if (row.top_k > 0 && row.top_k < std::ssize(logits)) {
    floor = raise_floor(logits, floor, row.top_k, Count{}, scratch);
  }
  if (row.top_p < 1) {
    const double wanted = row.top_p * weight_from(logits, floor, likelihood);
    floor = raise_floor(logits, floor, wanted, likelihood, scratch);
  }
  return draw(logits, floor, likelihood, row.uniform);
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
void list_best(Logits logits, std::span<ScoredToken> top, float* scratch) {
  if (top.empty()) return;
  const auto wanted = static_cast<double>(top.size());
  const float floor = raise_floor(logits, -kInfinity, wanted, Count{}, scratch);
  auto ties = static_cast<int>(wanted - weight_from(logits, just_above(floor), Count{}));
  size_t token = 0;
  for (size_t listed = 0; listed < top.size(); ++token) {
    token = find_at_least(logits, floor, token);
    if (logits[token] > floor || ties-- > 0) {
      top[listed++] = {static_cast<int32_t>(token), logits[token]};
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

void score(Logits logits, float largest, ScoredToken& chosen, std::span<ScoredToken> top,
           float* scratch) {
  const double log_total = std::log(weight_from(logits, kLowest, Likelihood{largest}));
  const auto logprob = [&](double logit) {
    return static_cast<float>(logit - largest - log_total);
  };
  const float logit = logits[chosen.token];
  chosen.logprob = logprob(logit);
  chosen.rank = 1 + static_cast<int32_t>(weight_from(logits, just_above(logit), Count{}));
  list_best(logits, top, scratch);
  for (ScoredToken& entry : top) entry.logprob = logprob(entry.logprob);
}

/// `scratch` and `copy` each have room for a row and one more vector.
void sample_row(const SampleArgs& args, int index, float* scratch, float* copy) {
  const SampleRow& row = args.rows[index];
  float* own = args.logits + index * args.stride;
  const Logits logits(own, args.vocabulary);
  const bool scored = row.top_count >= 0;
  const float largest = largest_of(logits);
  int32_t token = row.forced_token;
  if (!std::isfinite(largest)) {
    token = kNoToken;
  } else if (token < 0 && row.adjustment_count == 0 && row.pending < 0 && row.first_mask < 0) {
    token = choose(logits, largest, row, scratch);
  } else if (token < 0) {
    float* changed = scored ? copy : own;
    if (row.first_mask >= 0) {
      apply_mask(logits, args.masks + row.first_mask, changed);
    } else if (scored) {
      std::ranges::copy(logits, copy);
    }
    adjust(args, row, changed);
    const Logits adjusted(changed, logits.size());
    token = choose(adjusted, largest_of(adjusted), row, scratch);
  }
  args.tokens[index] = token;
  args.chosen[index] = {.token = token};
  if (!scored) return;
  const std::span top(args.top + row.first_top, row.top_count);
  if (token == kNoToken) {
    std::ranges::fill(top, ScoredToken{.token = kNoToken});
  } else {
    score(logits, largest, args.chosen[index], top, scratch);
  }
}

}  // namespace

void sample(Context& context, const SampleArgs& args) {
  const size_t pitch = round_up(args.vocabulary + kLanes, kCacheLine);
  auto* scratch = context.workspace.reserve<float>(2 * pitch * context.pool.size());
  context.pool.run(args.count, [&](int row, int thread) {
    float* own = scratch + 2 * pitch * thread;
    sample_row(args, row, own, own + pitch);
  });
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
