#pragma once

#include <cmath>
#include <optional>

#include "kernels/cpu/simd/formats.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {

struct Norm {
  const float* weight = nullptr;  ///< Optional.
  float epsilon = 0;
  bool centred = false;              ///< LayerNorm, and not RMSNorm.
  const float* bias = nullptr;       ///< Optional.
  std::optional<float> mean_square;  ///< Of a longer row, of which this is a part.
};

inline float mean_of(const float* row, int width) {
  Floats sum = splat(0);
  for (int i = 0; i < width; i += kLanes) sum += load_some(row + i, width - i);
  return sum_of(sum) / static_cast<float>(width);
}

inline float sum_of_squares(const float* in, int width, Floats mean = splat(0)) {
  Floats squares = splat(0);
  for (int i = 0; i < width; i += kLanes) {
    const Floats value = hn::IfThenElseZero(hn::FirstN(kFloats, std::min(width - i, kLanes)),
                                            load_some(in + i, width - i) - mean);
    squares = hn::MulAdd(value, value, squares);
  }
  return sum_of(squares);
}

/// `out` may be `in`.
inline void normalize(Norm norm, const float* in, int width, float* out) {
  const Floats mean = splat(norm.centred ? mean_of(in, width) : 0);
  const float mean_square = norm.mean_square
                                ? *norm.mean_square
                                : sum_of_squares(in, width, mean) / static_cast<float>(width);
  const Floats scale = splat(1 / std::sqrt(mean_square + norm.epsilon));
  for (int i = 0; i < width; i += kLanes) {
    const int left = width - i;
    Floats value = (load_some(in + i, left) - mean) * scale;
    if (norm.weight != nullptr) value *= load_some(norm.weight + i, left);
    if (norm.bias != nullptr) value += load_some(norm.bias + i, left);
    store_some(value, out + i, left);
  }
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
