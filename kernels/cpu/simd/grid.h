#pragma once

// Sums over units of inputs, whose order does not matter, here or between ranks.

#include "kernels/cpu/simd/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {

/// Rounds each sum to a multiple of 2^-30, so that adding it to its total in float64 is exact.
HWY_INLINE Floats on_grid(Floats sums) {
  // Floats from 2^-7 up are such multiples, and this offset takes the smaller ones there.
  const Floats offset = splat(0x1p-6F);
  return sums + offset - offset;
}

HWY_INLINE void add_on_grid(Floats sums, double* totals) {
  for_each_widened(on_grid(sums), [&](Doubles rounded, int lane) {
    hn::StoreU(rounded + hn::LoadU(kDoubles, totals + lane), kDoubles, totals + lane);
  });
}

/// Ends a unit: its sums join their totals, and start again.
HWY_INLINE void move_to_grid(float* sums, int count, double* totals) {
  for (int i = 0; i < count; i += kLanes) {
    add_on_grid(load(sums + i), totals + i);
    store(splat(0), sums + i);
  }
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
