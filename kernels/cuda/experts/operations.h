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

/// A layer's experts. Its pointers are to device memory.
struct ExpertTable {
  int count = 0;
  const int32_t* widths = nullptr;
  const ExpertMatrix* in = nullptr;
  const ExpertMatrix* down = nullptr;
  int widest = 0;
  bool wide = true;  ///< Whether every matrix's rows split into runs of 16 bytes.
  bool gated = false;
  Quantization quantization = Quantization::none;
};

void route(const RouteArgs& args, const Queue& queue);
/// Fills `order`, and `tiles` with `tile_count` of at most `tile_rows`. The last may be empty.
void sort_choices(const ExpertArgs& args, const ExpertTable& table, int tile_rows, int tile_count,
                  const Queue& queue);
void run_experts(const ExpertArgs& args, const ExpertTable& table, const Queue& queue);

}  // namespace lockstep::cuda
