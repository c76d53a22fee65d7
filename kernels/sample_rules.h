#pragma once

// What sampling does alike on the CPU and on CUDA.

#include <cmath>
#include <cstdint>

#include "kernels/anywhere.h"
#include "kernels/sample_args.h"

namespace lockstep {

/// Output `index` of SplitMix64. Every bit of the seed reaches every bit of it.
LOCKSTEP_ANYWHERE uint64_t split_mix(uint64_t seed, uint64_t index = 0) {
  uint64_t x = seed + (index + 1) * 0x9e3779b97f4a7c15U;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
  return x ^ (x >> 31);
}

/// The Gumbel noise of a group of tokens with neighbouring ids.
///
/// A token's noise is -log(t), for an exponential time t. The least of n such times is one over n,
/// it falls to any of them alike, and each of the others comes a fresh exponential time later. So
/// one hash gives a group's leader and a ceiling on all its noise, and a draw passes over most
/// groups unread. Times go down to 2^-61, so a token as rare as 10^-16 still comes at its rate.
class NoiseGroup {
 public:
  static constexpr int kTokens = 256;

  /// The group that has `token`, under a `SampleRow::noise`.
  LOCKSTEP_ANYWHERE NoiseGroup(uint64_t noise, int token)
      : noise_(noise),
        bits_(split_mix(noise, 2 * static_cast<uint64_t>(token / kTokens) + 1)),
        leader_(token / kTokens * kTokens + static_cast<int>(bits_ % kTokens)) {}

  /// The token with the most noise. It may lie beyond the vocabulary.
  LOCKSTEP_ANYWHERE int leader() const { return leader_; }

  template <typename Real>
  LOCKSTEP_ANYWHERE Real noise(int token) const {
    const Real first = exponential<Real>(bits_) / kTokens;
    return -std::log(token == leader_ ? first : first + exponential<Real>(bits_of(token)));
  }

  // These are quicker, and above the noise by more than float32 sums of it can be off.
  LOCKSTEP_ANYWHERE float ceiling() const { return ceiling_at(uniform<float>(bits_) / kTokens); }
  LOCKSTEP_ANYWHERE float ceiling(int token) const {
    return token == leader_ ? ceiling() : ceiling_at(uniform<float>(bits_of(token)));
  }

 private:
  LOCKSTEP_ANYWHERE uint64_t bits_of(int token) const {
    return split_mix(noise_, 2 * static_cast<uint64_t>(token));
  }

  /// Above 0, from the upper 52 bits. A float32 keeps its precision where it counts, near 0.
  template <typename Real>
  LOCKSTEP_ANYWHERE static Real uniform(uint64_t bits) {
    return static_cast<Real>(static_cast<int64_t>(bits >> 11 | 1)) * static_cast<Real>(0x1p-53);
  }

  /// It is at least the uniform number.
  template <typename Real>
  LOCKSTEP_ANYWHERE static Real exponential(uint64_t bits) {
    const Real share = uniform<Real>(bits);
    return -std::log1p(share < 1 ? -share : static_cast<Real>(0x1p-24 - 1));
  }

  LOCKSTEP_ANYWHERE static float ceiling_at(float time) { return 0x1p-10F - std::log(time); }

  uint64_t noise_;
  uint64_t bits_;
  int leader_;
};

/// Place `index` in the list of best tokens of a processed row that leaves only `forced`.
LOCKSTEP_ANYWHERE ScoredToken listed_beside_forced(int32_t forced, int index) {
  if (index == 0) return {forced, 0, 1};
  return {index <= forced ? index - 1 : index, -INFINITY, 2};
}

}  // namespace lockstep
