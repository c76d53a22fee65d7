#pragma once

// Top-p: the floor from which a row's largest logits have a share of its likelihood. Two narrow
// searches come before a selection over the whole row. They round differently, so what they find
// stands only if it is clear of the share: by the worst error in the first, and by several times
// the usual one in the second. Which of the three answers depends only on the row and its settings.

#include <optional>

#include "kernels/cpu/simd/sample_select.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA::selection {

/// A row's weights, kept so that later passes over it need no exponentials.
struct Recorded {
  const float* row = nullptr;
  float* weights = nullptr;  ///< Room for the row and one more vector.

  template <int kCount>
  HWY_INLINE void operator()(Floats (&logits)[kCount], const float* from) const {
    LOCKSTEP_UNROLL
    for (int i = 0; i < kCount; ++i) logits[i] = load(weights + (from - row) + i * kLanes);
  }
};

struct Recording {
  Likelihood likelihood;
  Recorded to;

  template <int kCount>
  HWY_INLINE void operator()(Floats (&logits)[kCount], const float* from) const {
    likelihood(logits, from);
    LOCKSTEP_UNROLL
    for (int i = 0; i < kCount; ++i) store(logits[i], to.weights + (from - to.row) + i * kLanes);
  }
};

class ShareSearch {
 public:
  /// Only logits from `floor` up count, and `recorded` gets their weights. `scratch` has room for
  /// the row and one more vector.
  ShareSearch(const Row& row, float floor, float share, Likelihood likelihood, Recorded recorded,
              float* scratch)
      : row_(row),
        floor_(floor),
        likelihood_(likelihood),
        recorded_(recorded),
        scratch_(scratch),
        total_(weight_from(row, floor, Recording{likelihood, recorded})),
        wanted_(share * total_) {}

  /// The highest floor that keeps the share.
  float find() const {
    if (const auto found = among_likely_tokens()) return *found;
    if (const auto found = near_an_estimate()) return *found;
    return select(keep_from(row_, floor_, scratch_), floor_, wanted_, likelihood_, scratch_);
  }

 private:
  /// Mostly the cut falls among a few.
  std::optional<float> among_likely_tokens() const {
    constexpr double kMostError = 0x1p-17;  // More than two sums of the same weights can differ by.
    constexpr double kMany = 1024;
    if (total_ > kMany) return {};  // No token weighs over 1.
    const auto gap = static_cast<float>(std::log(4 * kMostError * total_));
    const float likely = std::max(floor_, likelihood_.largest + gap / likelihood_.coldness);
    const Logits few = keep_from(row_, likely, scratch_);
    if (few.size() > row_.logits.size() / 4) return {};
    return among(few, likely, 0, kMostError);
  }

  /// In a wide distribution a sample says roughly where the cut is. It estimates the weight below
  /// the cut, since that above may lie in a few tokens that it misses.
  std::optional<float> near_an_estimate() const {
    constexpr size_t kSampled = 2048;
    constexpr double kDoubt = 1.25;
    // Tokens here weigh too little for any cut to be clear by the worst error.
    constexpr double kUsualError = 0x1p-22;
    const size_t size = row_.logits.size();
    if (size < 8 * kSampled) return {};
    for (size_t i = 0; i < kSampled; i += kLanes) {
      store(load(&row_.logits[i * size / kSampled]), scratch_ + i);
    }
    const Logits sample = keep_between({scratch_, kSampled}, floor_, kInfinity, scratch_);
    const double sampled = weight_from(sample, floor_, likelihood_);
    const auto dropping = [&](double weight) {
      const double left = sampled - weight * kSampled / static_cast<double>(size);
      return select(sample, floor_, left, likelihood_, scratch_ + kSampled);
    };
    const float low = dropping((total_ - wanted_) / kDoubt);
    const float high = just_above(dropping((total_ - wanted_) * kDoubt));

    const double above = weight_from(row_, high, recorded_);
    if (above >= wanted_) return among(keep_from(row_, high, scratch_), high, 0, kUsualError);
    return among(keep_between(row_.logits, low, high, scratch_), low, above, kUsualError);
  }

  /// `open` holds the logits from `low` up to some that weigh `above`, at the start of the scratch.
  std::optional<float> among(Logits open, float low, double above, double error) const {
    const auto weight = [&](float floor) { return above + weight_from(open, floor, likelihood_); };
    if (open.size() > row_.logits.size() / 2 || weight(low) <= wanted_) return {};
    const float found = select(open, low, wanted_ - above, likelihood_, scratch_ + open.size());
    const bool clear =
        weight(found) > wanted_ * (1 + error) && weight(just_above(found)) < wanted_ * (1 - error);
    return clear ? std::optional(found) : std::nullopt;
  }

  const Row& row_;
  float floor_;
  Likelihood likelihood_;
  Recorded recorded_;
  float* scratch_;
  double total_;
  double wanted_;
};

}  // namespace lockstep::cpu::LOCKSTEP_ISA::selection
HWY_AFTER_NAMESPACE();
