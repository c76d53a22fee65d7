#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/layer_args.h"

namespace lockstep::cuda {

__device__ __forceinline__ float times_sigmoid(float x, float argument) {
  return __fdividef(x, 1 + __expf(-argument));
}

__device__ __forceinline__ float apply(Activation activation, float x) {
  constexpr float kHalfRoot2 = 0.7071067811865476F;
  constexpr float kRoot8OverPi = 1.5957691216057308F;
  switch (activation) {
    case Activation::silu:
      return times_sigmoid(x, x);
    case Activation::gelu:
      return 0.5F * x * (1 + erff(x * kHalfRoot2));
    case Activation::gelu_tanh:
      return times_sigmoid(x, kRoot8OverPi * (x + 0.044715F * x * x * x));
    case Activation::sigmoid:
      return times_sigmoid(1, x);
    case Activation::relu_squared:
      return x < 0 ? 0 : x * x;
    default:
      return x < 0 ? 0 : x;
  }
}

}  // namespace lockstep::cuda
