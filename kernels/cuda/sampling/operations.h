#pragma once

#include "kernels/cuda/queue.h"
#include "kernels/decode_kernels.h"

namespace lockstep::cuda {

/// See `DecodeKernels::sample_with`. With null, it takes the arguments' own.
void sample_with(const SampleArgs& args, const SampleTables* tables, const Queue& queue);

}  // namespace lockstep::cuda
