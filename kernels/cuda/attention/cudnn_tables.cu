#include "kernels/cuda/attention/implementations.h"
#include "kernels/cuda/rows.cuh"

namespace lockstep::cuda {
namespace {

struct TableParams {
  AttendArgs args;
  int first = 0;
  CudnnTables* tables = nullptr;
  int32_t* blocks = nullptr;
  int row_length = 0;
  int filled = 0;  ///< Of each row.
};

__global__ void __launch_bounds__(kRowThreads)
    cudnn_tables_kernel(const __grid_constant__ TableParams params) {
  const AttendArgs& args = params.args;
  const int place = row_index();
  const bool real = params.first + place < args.batch.count;
  const SequenceSpan span = args.batch.sequences[min(params.first + place, args.batch.count - 1)];
  const int size = args.cache.block_size;
  if (place < CudnnTables::kSequences) {
    // A tile of keys may reach past the sequence's end, so those entries name a block too.
    for_own_items(params.filled, [&](int index) {
      const bool owned = index * size < span.key_len;
      params.blocks[place * params.row_length + index] =
          owned ? args.batch.block_tables[span.table_offset + index] : 0;
    });
  }
  if (blockIdx.y != 0 || thread_index() != 0) return;
  CudnnTables& tables = *params.tables;
  const int row = span.first_row + (real ? 0 : span.query_len);
  tables.query_offsets[place] = static_cast<int32_t>(row * args.query.row_stride);
  tables.out_offsets[place] = static_cast<int32_t>(row * args.out.row_stride);
  if (place == CudnnTables::kSequences) return;
  tables.query_lens[place] = real ? span.query_len : 0;
  tables.key_lens[place] = real ? span.key_len : 0;
}

}  // namespace

void fill_cudnn_tables(const AttendArgs& args, int first, CudnnTables* tables, int32_t* blocks,
                       int row_length, const Queue& queue) {
  constexpr int kWidestTile = 256;
  const int filled = round_up(args.batch.max_key_len, kWidestTile) / args.cache.block_size;
  launch(cudnn_tables_kernel, row_shape(CudnnTables::kSequences + 1, filled), queue.stream(),
         TableParams{args, first, tables, blocks, row_length, filled});
}

}  // namespace lockstep::cuda
