#pragma once

// See `LatentKernels`. Each queues its work, with the queue's device current.

#include "kernels/cuda/queue.h"
#include "kernels/latent_kernels.h"

namespace lockstep::cuda {

void prepare_heads(const PrepareHeadsArgs& args, const Queue& queue);
void multiply_heads(const MultiplyHeadsArgs& args, const Queue& queue);
void choose_keys(const ChooseKeysArgs& args, const Queue& queue);

}  // namespace lockstep::cuda
