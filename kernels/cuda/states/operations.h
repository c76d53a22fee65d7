#pragma once

// Each queues what its namesake in `StateKernels` says, with the queue's device current.

#include "kernels/cuda/queue.h"
#include "kernels/state_kernels.h"

namespace lockstep::cuda {

void convolve(const ConvolveArgs& args, const Queue& queue);
void scan(const ScanArgs& args, const Queue& queue);
void gate_heads(const GateHeadsArgs& args, const Queue& queue);
void norm_heads(const NormHeadsArgs& args, const Queue& queue);

}  // namespace lockstep::cuda
