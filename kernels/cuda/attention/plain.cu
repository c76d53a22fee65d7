// Attention as its definition reads, with no shared memory, tensor cores or asynchronous copies.

#include "kernels/cuda/attention/plain.cuh"
#include "kernels/cuda/attention/score.cuh"
#include "kernels/cuda/rows.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kWarps = kRowThreads / kWarpSize;
constexpr int kMostColumns = 576 / kWarpSize;  ///< For each lane. See `require_head_dim`.

struct Query {
  int sequence = 0;
  int row = 0;
  int head = 0;
  int position = 0;

  __device__ int64_t offset(const HeadTensor& tensor, int of_head) const {
    return sequence * tensor.sequence_stride + row * tensor.row_stride +
           of_head * tensor.head_stride;
  }
};

template <typename T>
__device__ __forceinline__ float cached(const PagedTensor& tensor, DType type, int64_t index) {
  if (!is_fp8(type)) return static_cast<float>(static_cast<const T*>(tensor.data)[index]);
  const uint4 wide = Fp8Widener<T>(type)(static_cast<const uint8_t*>(tensor.data)[index], 0);
  return static_cast<float>(same_bits<T>(static_cast<uint16_t>(wide.x)));
}

__device__ __forceinline__ bool keeps(const AttendArgs& args, const Query& query, int key) {
  const HeadTensor& mask = args.score.mask;
  if (mask.data != nullptr && !is_positive(mask, query.offset(mask, 0) + key)) return false;
  const BlockSparsity& sparsity = args.score.sparsity;
  if (sparsity.vert_stride <= 1) return true;
  const int block = key / sparsity.block_size;
  return block >= first_local_block(sparsity, query.position) ||
         blocks_to_vertical(args, query.head, block) == 0;
}

__device__ __forceinline__ float score_of(const ScoreOptions& options, const Query& query, int key,
                                          float product) {
  float score = product * options.scale;
  const int distance = key - query.position;
  if (options.softcap > 0) score = options.softcap * tanhf(__fdividef(score, options.softcap));
  if (options.alibi_slopes != nullptr) {
    score -= options.alibi_slopes[query.sequence * options.alibi_sequence_stride + query.head] *
             fabsf(static_cast<float>(distance));
  }
  if (options.relative_bias == nullptr) return score;
  const int radius = options.bias_radius;
  return score + options.relative_bias[query.head * (2 * radius + 1) + radius +
                                       min(max(distance, -radius), radius)];
}

template <typename T>
__device__ __forceinline__ void attend_query(const AttendArgs& args, const SequenceSpan& span,
                                             const Query& query) {
  const HeadLayout& heads = args.heads;
  const CacheView& cache = args.cache;
  const int kv_head =
      (heads.first_head + query.head) / heads.group - heads.first_head / heads.group;
  const T* own = static_cast<const T*>(args.query.data) + query.offset(args.query, query.head);
  const bool has_sink = args.score.sinks != nullptr;
  float largest = has_sink ? args.score.sinks[query.head] : -kInfinity;
  float total = has_sink ? 1 : 0;
  float sums[kMostColumns] = {};
  const KeyRange keys =
      window_of(args.score, query.position, query.position) & KeyRange{0, span.key_len};
#pragma unroll 1
  for (int key = keys.begin; key < keys.end; ++key) {
    if (!keeps(args, query, key)) continue;
    const int slot = span.first_slot + key;
    const int block = args.batch.block_tables[span.table_offset + slot / cache.block_size];
    const auto start = [&](const PagedTensor& tensor) {
      return block * tensor.block_stride + slot % cache.block_size * tensor.slot_stride +
             kv_head * tensor.head_stride;
    };
    const int64_t key_start = start(cache.keys);
    const int64_t value_start = start(cache.values);
    float product = 0;
#pragma unroll 1
    for (int column = lane_index(); column < heads.head_dim; column += kWarpSize) {
      product +=
          static_cast<float>(own[column]) * cached<T>(cache.keys, cache.dtype, key_start + column);
    }
    const float score = score_of(args.score, query, key, warp_reduce(product, Sum{}));
    const float shrink = score > largest ? __expf(largest - score) : 1;
    largest = fmaxf(largest, score);
    const float weight = __expf(score - largest);
    total = total * shrink + weight;
#pragma unroll
    for (int i = 0; i < kMostColumns; ++i) {
      const int column = i * kWarpSize + lane_index();
      if (column >= heads.head_dim) continue;
      sums[i] =
          sums[i] * shrink + weight * cached<T>(cache.values, cache.dtype, value_start + column);
    }
  }
  T* out = static_cast<T*>(args.out.data) + query.offset(args.out, query.head);
  const float factor = total == 0 ? 0 : __fdividef(cache.values.scale, total);
#pragma unroll
  for (int i = 0; i < kMostColumns; ++i) {
    const int column = i * kWarpSize + lane_index();
    if (column < heads.head_dim) out[column] = static_cast<T>(sums[i] * factor);
  }
  if (args.log_sum_exp.data == nullptr || lane_index() != 0) return;
  static_cast<float*>(args.log_sum_exp.data)[query.offset(args.log_sum_exp, query.head)] =
      largest + __logf(total);
}

template <typename T>
__global__ void __launch_bounds__(kRowThreads)
    plain_attention_kernel(const __grid_constant__ AttentionParams params) {
  const int heads = params.args.heads.query_heads;
  const int sequence = params.first_sequence + row_index();
  const SequenceSpan span = params.args.batch.sequences[sequence];
  const int stride = static_cast<int>(gridDim.y) * kWarps;
#pragma unroll 1
  for (int item = static_cast<int>(blockIdx.y) * kWarps + warp_index();
       item < span.query_len * heads; item += stride) {
    const int index = item / heads;
    attend_query<T>(
        params.args, span,
        {sequence, span.first_row + index, item % heads, span.key_len - span.query_len + index});
  }
}

}  // namespace

void attend_plainly(const AttentionParams& params, const Queue& queue) {
  const int64_t rows = int64_t{params.max_query_len} * params.args.heads.query_heads;
  with_half_type(params.args.query.dtype, [&]<typename T>(T) {
    launch(plain_attention_kernel<T>, row_shape(params.sequences, rows * kWarpSize), queue.stream(),
           params);
  });
}

}  // namespace lockstep::cuda
