#pragma once

#include "kernels/cuda/queue.h"

namespace lockstep::cuda {

/// `DecodeKernels::rotate_and_attend` in one launch. False, with nothing queued, for other shapes
/// than that takes.
bool attend_rotating(const RotateAndCacheArgs& rotation, const AttendArgs& args, bool deterministic,
                     const Queue& queue);

/// `attend` for a deterministic back end. It takes no notice of partitions.
void attend_in_spans(const AttendArgs& args, const Queue& queue);

}  // namespace lockstep::cuda
