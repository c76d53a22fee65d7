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

/// Makes the rest of a sequence's last block finite. A kernel that loads whole tiles gives what is
/// there a weight of 0, which does not stop NaN.
__device__ __forceinline__ void clean_tail(const AttendArgs& args, int block, int used) {
  const CacheView& cache = args.cache;
  const int head_dim = args.heads.head_dim;
  const int width = args.heads.kv_heads * head_dim;
  const int exponent = cache.dtype == DType::float16 ? 0x7c00 : 0x7f80;
  for_own_items((cache.block_size - used) * width, [&](int i) {
    const auto clean = [&](const PagedTensor& tensor) {
      uint16_t& bits = static_cast<uint16_t*>(
          tensor.data)[block * tensor.block_stride + (used + i / width) * tensor.slot_stride +
                       i % width / head_dim * tensor.head_stride + i % head_dim];
      if ((bits & exponent) == exponent) bits = 0;
    };
    clean(cache.keys);
    clean(cache.values);
  });
}

__global__ void __launch_bounds__(kRowThreads)
    cudnn_tables_kernel(const __grid_constant__ TableParams params) {
  const AttendArgs& args = params.args;
  const int place = row_index();
  const bool real = params.first + place < args.batch.count;
  const SequenceSpan span = args.batch.sequences[min(params.first + place, args.batch.count - 1)];
  const int size = args.cache.block_size;
  if (place < CudnnTables::kSequences) {
    // A tile of keys may reach past the sequence's end, so those entries name its last block again.
    const int32_t* table = args.batch.block_tables + span.table_offset;
    const int last = max(span.key_len - 1, 0) / size;
    for_own_items(params.filled, [&](int index) {
      params.blocks[place * params.row_length + index] = table[min(index, last)];
    });
    if (real) clean_tail(args, table[last], span.key_len - last * size);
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
  const int width = args.heads.kv_heads * args.heads.head_dim;
  launch(cudnn_tables_kernel, row_shape(CudnnTables::kSequences + 1, std::max(filled, width)),
         queue.stream(), TableParams{args, first, tables, blocks, row_length, filled});
}

}  // namespace lockstep::cuda
