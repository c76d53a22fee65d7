#pragma once

// Lets the last block of a kernel join the blocks' parts, which saves the launch of another.

#include "kernels/cuda/reduce.cuh"

namespace lockstep::cuda {

/// Whether this block is the last of `blocks` to get here with this counter. If so it sees what the
/// others wrote before, and the counter is 0 again. The whole block calls this.
__device__ __forceinline__ bool arrives_last(unsigned* counter, int blocks) {
  __syncthreads();
  bool last = false;
  if (thread_index() == 0) {
    const auto others = static_cast<unsigned>(blocks - 1);
    __threadfence();
    last = atomicInc(counter, others) == others;
    __threadfence();
  }
  return __syncthreads_or(last) != 0;
}

}  // namespace lockstep::cuda
