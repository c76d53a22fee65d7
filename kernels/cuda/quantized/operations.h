#pragma once

// Our own kernels for `quantized::Weights`.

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

/// Writes dense 16-bit rows of weights that have wide spans. The first output starts a panel.
void unpack_rows(const quantized::Weights& weights, int first_output, const Rows& to,
                 const Queue& queue);
/// With a scale for each row, or for each 128 inputs, that takes its largest to FP8's. The scales
/// are [groups, rows], and the rows are aligned to 16 bytes.
void round_to_fp8(const Rows& in, bool by_group, const Rows& codes, float* scales,
                  const Queue& queue);

/// `out = out * factor * row_scales[row] * column_scales[column] + bias[column]`.
struct RescaleArgs {
  Rows out;  ///< Of 16 bits, in runs of 16 bytes.
  float factor = 1;
  const float* row_scales = nullptr;
  const float* column_scales = nullptr;
  const float* bias = nullptr;  ///< Optional.
};
void rescale(const RescaleArgs& args, const Queue& queue);

}  // namespace lockstep::cuda
