#pragma once

// Scores, and the running softmax of one row.

#include <cmath>

#include "core/arithmetic.h"
#include "kernels/cpu/attention_plan.h"
#include "kernels/cpu/simd/soft_cap.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {

inline constexpr int kTileVectors = kKeyTile / kLanes;

/// A view of one row's softmax over some keys. A key weighs `exp(score - reference)`. The floats
/// are the weighted sum of values, a vector whose lanes add up to the weight, and the reference.
class SoftmaxState {
 public:
  /// `width` is the head size in whole vectors.
  SoftmaxState(float* data, int width) : data_(data), width_(width) {}

  static constexpr int pitch(int width) { return round_up(width + kLanes + 1, 16); }

  float* values() const { return data_; }
  float* weights() const { return data_ + width_; }
  float& reference() const { return data_[width_ + kLanes]; }
  float total_weight() const { return sum_of(load(weights())); }

  void clear() const {
    for (int i = 0; i <= width_; i += kLanes) store(splat(0), data_ + i);
    reference() = kNoKeys;
  }

  /// Moves the reference up.
  void rebase(float to) const {
    if (reference() != kNoKeys) {
      const Floats factor = exponential(splat(reference() - to));
      for (int i = 0; i <= width_; i += kLanes) store(load(data_ + i) * factor, data_ + i);
    }
    reference() = to;
  }

  /// Takes in the state of later keys. One without keys changes nothing.
  void merge(const SoftmaxState& later) const {
    if (later.reference() > reference()) rebase(later.reference());
    const Floats factor = exponential(splat(later.reference() - reference()));
    for (int i = 0; i <= width_; i += kLanes) {
      store(hn::MulAdd(load(later.data_ + i), factor, load(data_ + i)), data_ + i);
    }
  }

  /// Takes in a score that has no value.
  void add_sink(float score) const {
    if (score > reference()) rebase(score);
    *weights() += hn::GetLane(exponential(splat(score - reference())));
  }

 private:
  static constexpr float kNoKeys = std::numeric_limits<float>::lowest();

  float* data_;
  int width_;
};

/// Where a tile of scores is.
struct ScorePlace {
  int sequence = 0;
  int head = 0;
  int distance = 0;  ///< The tile's first key, less the query's position.
};

inline bool changes_scores(const ScoreOptions& options) {
  return options.softcap > 0 || options.alibi_slopes != nullptr || options.relative_bias != nullptr;
}

/// Applies the scale, the soft cap and the biases to a tile of dot products.
inline void change_scores(const ScoreOptions& options, float scale, ScorePlace place,
                          float* scores) {
  for (int key = 0; key < kKeyTile; key += kLanes) {
    Floats score = load(scores + key) * splat(scale);
    if (options.softcap > 0) score = soft_cap(score, options.softcap);
    const auto distance = hn::Iota(kInts, 0) + hn::Set(kInts, place.distance + key);
    if (options.alibi_slopes != nullptr) {
      const float slope =
          options.alibi_slopes[place.sequence * options.alibi_sequence_stride + place.head];
      score = hn::NegMulAdd(splat(slope), hn::Abs(hn::ConvertTo(kFloats, distance)), score);
    }
    if (options.relative_bias != nullptr) {
      const int radius = options.bias_radius;
      const float* biases = options.relative_bias + int64_t{place.head} * (2 * radius + 1);
      const auto index =
          hn::Clamp(distance + hn::Set(kInts, radius), hn::Zero(kInts), hn::Set(kInts, 2 * radius));
      score += hn::GatherIndex(kFloats, biases, index);
    }
    store(score, scores + key);
  }
}

struct WeighOptions {
  float scale = 1;
  /// How far a score may pass the reference before that moves. With 0 it is the largest score.
  float slack = 0;
};

/// Replaces a tile of scores with their weights, as operands of `Math`, and adds those to the
/// state.
template <typename Math>
HWY_INLINE void weigh_scores(float* tile, KeySet kept, WeighOptions options,
                             const SoftmaxState& state) {
  Floats scores[kTileVectors];
  LOCKSTEP_UNROLL
  for (int v = 0; v < kTileVectors; ++v) scores[v] = load(tile + v * kLanes) * splat(options.scale);
  if (kept != ~KeySet{0}) {
    LOCKSTEP_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      const KeySet bits = kept >> (v * kLanes);
      const auto mask = hn::LoadMaskBits(kFloats, reinterpret_cast<const uint8_t*>(&bits));
      scores[v] = hn::IfThenElse(mask, scores[v], splat(-kInfinity));
    }
  }
  Floats largest = scores[0];
  LOCKSTEP_UNROLL
  for (int v = 1; v < kTileVectors; ++v) largest = hn::Max(largest, scores[v]);
  if (!hn::AllFalse(kFloats, largest > splat(state.reference() + options.slack))) {
    state.rebase(max_of(largest));
  }
  const Floats reference = splat(state.reference());
  Floats total = load(state.weights());
  LOCKSTEP_UNROLL
  for (int v = 0; v < kTileVectors; v += 2) {
    const Floats first = exponential(scores[v] - reference);
    const Floats second = exponential(scores[v + 1] - reference);
    total += first + second;
    Math::store_two(first, second, tile + v * kLanes / Math::kPerWord);
  }
  store(total, state.weights());
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
