#pragma once

#include "kernels/cuda/numbers.cuh"

namespace lockstep::cuda {

/// Rounds to a multiple of 2^-30. Sums of those are exact in float64 below 2^22, so neither their
/// order nor who adds them changes a bit.
__device__ __forceinline__ double on_grid(float value) {
  // From this size on, every float32 is such a multiple.
  constexpr float kCoarse = 0x1p-7F;
  const float lift = fabsf(value) < kCoarse ? copysignf(kCoarse, value) : 0;
  return (value + lift) - lift;
}

}  // namespace lockstep::cuda
