#pragma once

// What `ExpertKernels` queues. The host never learns which experts were chosen.

#include "kernels/cuda/queue.h"
#include "kernels/expert_kernels.h"
#include "kernels/quantized/format.h"

namespace lockstep::cuda {

struct ExpertMatrix {
  quantized::Layout layout;  ///< If it is not quantised, the weights are dense rows.
  const std::byte* weights = nullptr;
  const float* bias = nullptr;
};

constexpr int bits_of(const quantized::Layout& layout) {
  return layout.form.codes == Quantization::none ? 16 : quantized::code_bits(layout.form.codes);
}

/// A layer's experts, each matrix in a form of its own. Its pointers are to device memory.
struct ExpertTable {
  int count = 0;
  const int32_t* widths = nullptr;
  const ExpertMatrix* in = nullptr;
  const ExpertMatrix* down = nullptr;
  int widest = 0;
  bool gated = false;
  int unit = 0;
  bool wide = true;   ///< Whether every matrix has `has_wide_spans`.
  int most_bits = 0;  ///< Of any matrix's codes, or 16 if one has none.
};

void route(const RouteArgs& args, const Queue& queue);
/// Fills `order`, and `tiles` with `tile_count` of at most `tile_rows`. The last may be empty.
void sort_choices(const ExpertArgs& args, const ExpertTable& table, int tile_rows, int tile_count,
                  const Queue& queue);
void run_experts(const ExpertArgs& args, const ExpertTable& table, const Queue& queue);

}  // namespace lockstep::cuda
