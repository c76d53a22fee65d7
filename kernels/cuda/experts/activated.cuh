#pragma once

#include "kernels/cuda/activation.cuh"
#include "kernels/expert_kernels.h"

namespace lockstep::cuda {

__device__ __forceinline__ float activated(const ExpertArgs& args, float gate, float up) {
  const float limit = args.swiglu_limit;
  if (limit == 0) return apply(args.activation, gate) * up;
  gate = gate > limit ? limit : gate;
  up = fabsf(up) > limit ? copysignf(limit, up) : up;
  return (up + 1) * times_sigmoid(gate, args.swiglu_alpha * gate);
}

}  // namespace lockstep::cuda
