#pragma once

// The operations that our own kernels do. Each queues its work, with the queue's device current.

#include "kernels/cuda/queue.h"

namespace lockstep::quantized {
struct Layout;
}

namespace lockstep::cuda {

void embed(const EmbedArgs& args, const Queue& queue);
void add_norm(const AddNormArgs& args, const Queue& queue);
void activate(const ActivateArgs& args, const Queue& queue);
/// Sets every row to `values`, or without them to zeros.
void fill_rows(const Rows& rows, const float* values, const Queue& queue);
/// Of float32 rows. See `MatmulArgs::softcap`.
void soft_cap(const Rows& rows, float limit, const Queue& queue);
/// See `Matmul::multiply`. It uses no tensor cores.
void plain_product(const Rows& in, const void* weights, const Rows& out, bool accumulate,
                   const Queue& queue);
/// The same for weights in any form.
void plain_product(const Rows& in, const quantized::Layout& layout, const void* weights,
                   const Rows& out, bool accumulate, const Queue& queue);
void rotary_angles(const RotaryAnglesArgs& args, const Queue& queue);
/// These two take the `mean_square_type`.
void mean_squares(const MeanSquaresArgs& args, DType square_type, const Queue& queue);
void rotate_and_cache(const RotateAndCacheArgs& args, DType square_type, const Queue& queue);
void attend(const AttendArgs& args, const Queue& queue);
void copy_rows(const CopyRowsArgs& args, const Queue& queue);
void copy_blocks(const CopyBlocksArgs& args, const Queue& queue);
void sample(const SampleArgs& args, const Queue& queue);

}  // namespace lockstep::cuda
