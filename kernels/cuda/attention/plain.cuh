#pragma once

#include "kernels/cuda/attention/params.cuh"

namespace lockstep::cuda {

/// For any rows: a warp takes one query of one head through its keys, one at a time. It leaves no
/// `PartitionOutputs`.
void attend_plainly(const AttentionParams& params, const Queue& queue);

}  // namespace lockstep::cuda
