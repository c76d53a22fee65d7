#pragma once

#include <memory>

#include "kernels/cuda/queue.h"
#include "kernels/lora_kernels.h"

namespace lockstep::cuda {

std::unique_ptr<LoraKernels> make_lora_kernels(const Queue& queue);

}  // namespace lockstep::cuda
