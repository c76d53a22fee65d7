#pragma once

// What the host tells a `BlockProduct`, and how it shapes the grid.

#include "kernels/cuda/quantized/operations.h"
#include "kernels/cuda/rows.cuh"

namespace lockstep::cuda {

inline constexpr int kProductWarps = 4;
inline constexpr int kProductThreads = kProductWarps * kWarpSize;
inline constexpr int kProductOutputs = kProductWarps * quantized::kPanel;
/// The groups that are copied to shared memory together.
inline constexpr int kStageGroups = 2;

/// How many blocks of so many rows a multiprocessor's registers must have room for.
__host__ __device__ constexpr int resident_products(int rows) { return rows <= 16 ? 4 : 3; }

struct ProductParams {
  MatmulArgs args;
  quantized::Layout layout;
  const std::byte* weights = nullptr;
  bool wide = false;  ///< Whether activations can be copied 16 bytes at a time.
  /// Where there are too few outputs to fill the device, the grid's z splits the stages, and the
  /// sums go to `parts`, [splits, rows, outputs].
  int split_stages = 0;
  float* parts = nullptr;
  /// With them, the last block of each tile adds the parts up. Without, another kernel does.
  unsigned* arrivals = nullptr;
};

inline ProductParams product_params(const MatmulArgs& args) {
  const auto& weights = static_cast<const quantized::Weights&>(*args.weight);
  return {args, weights.layout, weights.data.get(),
          are_wide({args.in}) && has_wide_spans(weights.layout)};
}

/// Into how many runs to cut the stages, so that a grid of `blocks` fills the device. They all run
/// at once, so their parts fit in the queue's own scratch memory.
inline int count_splits(const Queue& queue, int shared_bytes, int64_t blocks, int stages) {
  // A shorter split would spend its time filling its pipeline.
  constexpr int kLeastStages = 4;
  const auto room =
      static_cast<int>(queue.resident_blocks(shared_bytes, resident_products(0)) / blocks);
  const int most = std::min(room, stages / kLeastStages);
  return most > 1 ? ceil_div(stages, ceil_div(stages, most)) : 1;
}

}  // namespace lockstep::cuda
