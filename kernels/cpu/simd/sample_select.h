#pragma once

// Selection without sorting: the floor from which a row's largest logits reach a count or a weight.
// The order of the sums and the choice of pivots decide the last bits, and so what a seed gives.

#include <algorithm>
#include <cmath>
#include <span>

#include "core/arithmetic.h"
#include "kernels/cpu/simd/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA::selection {

using Logits = std::span<const float>;

inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
/// Sums are float32 within a run of this many logits, and float64 across runs.
inline constexpr size_t kRun = size_t{32} * kLanes;

/// It passes over the subnormal numbers if a host has set them to count as 0.
inline float just_above(float logit) {
  const float next = std::nextafter(logit, kInfinity);
  return next > logit ? next : std::numeric_limits<float>::min();
}

inline size_t runs_in(Logits logits) { return ceil_div(logits.size(), kRun); }

inline Logits run_at(Logits logits, size_t index) {
  return logits.subspan(index * kRun, std::min(kRun, logits.size() - index * kRun));
}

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

/// Logits, and what one pass finds out about them, so that later ones can skip runs.
struct Row {
  Logits logits;
  Logits peaks;       ///< The largest of each run.
  float largest = 0;  ///< NaN if any logit is NaN or plus infinity.
  float least = 0;
};

inline Row survey(Logits logits, float* peaks) {
  float largest = -kInfinity;
  Floats least = splat(kInfinity);
  auto usable = hn::FirstN(kFloats, kLanes);
  for (size_t index = 0; index < runs_in(logits); ++index) {
    const Logits run = run_at(logits, index);
    Floats peak = splat(-kInfinity);
    for_each_vector(run, run[0], [&](Floats x) {
      peak = hn::Max(peak, x);
      least = hn::Min(least, x);
      usable = hn::And(usable, x < splat(kInfinity));
    });
    peaks[index] = max_of(peak);
    largest = std::max(largest, peaks[index]);
  }
  return {.logits = logits,
          .peaks = {peaks, runs_in(logits)},
          .largest = hn::AllTrue(kFloats, usable) ? largest : kNan,
          .least = -max_of(hn::Neg(least))};
}

// Ways to replace logits with their weights. Each is also told where the logits came from.
struct Count {
  template <int kCount>
  HWY_INLINE void operator()(Floats (&logits)[kCount], const float* /*from*/) const {
    LOCKSTEP_UNROLL
    for (Floats& x : logits) x = splat(1);
  }
};

struct Likelihood {
  float largest = 0;
  float coldness = 1;  ///< One over the temperature.

  template <int kCount>
  HWY_INLINE void operator()(Floats (&logits)[kCount], const float* /*from*/) const {
    LOCKSTEP_UNROLL
    for (Floats& x : logits) x = (x - splat(largest)) * splat(coldness);
    exponentiate(logits);
  }
};

/// Calls `visit` on each vector of weights, in order. A logit below `floor` weighs 0.
template <typename Weigh, typename Visitor>
HWY_INLINE void for_each_weight(Logits logits, float floor, Weigh weigh, const Visitor& visit) {
  constexpr int kTogether = 4;
  constexpr size_t kStep = size_t{kTogether} * kLanes;
  for (; logits.size() >= kStep; logits = logits.subspan(kStep)) {
    Floats weights[kTogether];
    LOCKSTEP_UNROLL
    for (size_t i = 0; i < kTogether; ++i) weights[i] = load(&logits[i * kLanes]);
    weigh(weights, logits.data());
    LOCKSTEP_UNROLL
    for (size_t i = 0; i < kTogether; ++i) {
      visit(hn::IfThenElseZero(load(&logits[i * kLanes]) >= splat(floor), weights[i]));
    }
  }
  size_t vector = 0;
  for_each_vector(logits, kNan, [&](Floats x) {
    Floats weights[] = {x};
    weigh(weights, &logits[vector++ * kLanes]);
    visit(hn::IfThenElseZero(x >= splat(floor), weights[0]));
  });
}

/// The weight of the logits that are at least `floor`.
template <typename Weigh>
float weight_of_run(Logits run, float floor, Weigh weigh) {
  Floats sum = splat(0);
  for_each_weight(run, floor, weigh, [&](Floats weights) { sum += weights; });
  return sum_of(sum);
}

template <typename Weigh>
double weight_from(Logits logits, float floor, Weigh weigh) {
  double total = 0;
  for (size_t index = 0; index < runs_in(logits); ++index) {
    total += weight_of_run(run_at(logits, index), floor, weigh);
  }
  return total;
}

template <typename Weigh>
double weight_from(const Row& row, float floor, Weigh weigh) {
  double total = 0;
  for (size_t index = 0; index < row.peaks.size(); ++index) {
    if (row.peaks[index] >= floor) total += weight_of_run(run_at(row.logits, index), floor, weigh);
  }
  return total;
}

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
inline Logits keep_between(Logits logits, float floor, float ceiling, float* to) {
  size_t kept = 0;
  for_each_vector(logits, kNan, [&](Floats x) {
    const auto inside = hn::And(x >= splat(floor), x < splat(ceiling));
    store(compress(x, inside), to + kept);
    kept += hn::CountTrue(kFloats, inside);
  });
  return {to, kept};
}

/// The median of a few logits from scattered places.
inline float choose_pivot(Logits logits) {
  std::array<float, 9> picks{};
  for (size_t i = 0; i < picks.size(); ++i) picks[i] = logits[(i * 2654435761U) % logits.size()];
  std::ranges::sort(picks);
  return picks[picks.size() / 2];
}

/// The logits from `floor` up, in order: in `scratch`, unless they are all.
inline Logits keep_from(const Row& row, float floor, float* scratch) {
  if (row.least >= floor) return row.logits;
  size_t kept = 0;
  for (size_t index = 0; index < row.peaks.size(); ++index) {
    if (row.peaks[index] < floor) continue;
    kept += keep_between(run_at(row.logits, index), floor, kInfinity, scratch + kept).size();
  }
  return {scratch, kept};
}

/// The highest of the logits from which they weigh at least `wanted`, or else `floor`. `scratch`
/// has room for them and one more vector, and may be where they are.
template <typename Weigh>
float select(Logits open, float floor, double wanted, Weigh weigh, float* scratch) {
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

/// The highest floor, from `floor` up, that `count` logits reach.
inline float floor_for_count(const Row& row, float floor, size_t count, float* scratch) {
  const auto wanted = static_cast<double>(count);
  floor = std::max(floor, select(row.peaks, floor, wanted, Count{}, scratch));
  return select(keep_from(row, floor, scratch), floor, wanted, Count{}, scratch);
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA::selection
HWY_AFTER_NAMESPACE();
