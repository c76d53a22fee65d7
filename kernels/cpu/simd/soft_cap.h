#pragma once

#include <hwy/highway.h>
// Highway's mathematics must come after it.
#include <hwy/contrib/math/math-inl.h>

#include "kernels/cpu/simd/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {

/// `cap * tanh(x / cap)`. Highway's `Tanh` alone would turn NaN into a number.
HWY_INLINE Floats soft_cap(Floats x, float cap) {
  const auto is_nan = hn::IsNaN(x);
  const Floats numbers = hn::IfThenZeroElse(is_nan, x);
  return hn::IfThenElse(is_nan, x, splat(cap) * hn::Tanh(kFloats, numbers / splat(cap)));
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
