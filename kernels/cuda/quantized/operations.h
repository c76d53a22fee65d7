#pragma once

// Like their namesakes in kernels/cuda/operations.h and `Matmul`, for `quantized::Weights`.

#include <algorithm>

#include "kernels/cuda/queue.h"
#include "kernels/quantized/format.h"

namespace lockstep::cuda {

/// Whether every span starts and ends at a multiple of 8 inputs, which are 16 bytes of activations.
constexpr bool has_wide_spans(const quantized::Layout& layout) {
  return (layout.inputs | std::min(layout.unit, layout.inputs) | layout.cut | layout.skew_of(0)) %
             8 ==
         0;
}

void embed_quantized(const EmbedArgs& args, const Queue& queue);
void matmul_quantized(const MatmulArgs& args, const Queue& queue);

}  // namespace lockstep::cuda
