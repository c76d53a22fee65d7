#pragma once

// The operations of a deterministic back end, whose partial type is float64. A product's inputs are
// cut into fixed units, and each unit's float32 sum is rounded to a grid on which adding is exact.
// So blocks and ranks may share the units out in any way, and NCCL may add in any order.

#include "kernels/cuda/experts/operations.h"

namespace lockstep::cuda {

/// The most rows in a block of those products, each of whose sums takes three registers.
inline constexpr int kMostExactRows = 48;

void matmul_exactly(const MatmulArgs& args, const Queue& queue);
/// The experts' down product, from `activated` and so many `tiles` of at most `tile_rows`. It adds
/// to `out`.
void add_experts_exactly(const ExpertArgs& args, const ExpertTable& table, int tile_rows, int tiles,
                         const Queue& queue);

/// Looks rows up in the table's `type`, and widens them into the sum.
using LookUp = void (*)(const EmbedArgs&, const Queue&);
void embed_exactly(LookUp look_up, const EmbedArgs& args, DType type, const Queue& queue);
/// Sets float64 rows to zero.
void clear_sums(const Rows& sums, const Queue& queue);

}  // namespace lockstep::cuda
