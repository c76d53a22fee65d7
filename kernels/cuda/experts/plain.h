#pragma once

#include "kernels/cuda/experts/operations.h"

namespace lockstep::cuda {

/// Like `run_experts`. Of the scratch memory it uses only `activated`.
void run_experts_plainly(const ExpertArgs& args, const ExpertTable& table, const Queue& queue);

}  // namespace lockstep::cuda
