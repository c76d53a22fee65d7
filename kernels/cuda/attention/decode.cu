#include <algorithm>

#include "core/arithmetic.h"
#include "kernels/cuda/attention/rotate_heads.cuh"
#include "kernels/cuda/attention/split.cuh"
#include "kernels/cuda/handover.cuh"

namespace lockstep::cuda {
namespace {

/// Each warp streams tiles of its own, so the loop has no block-wide barrier. But a wide head takes
/// a team of all four.
template <typename T, int kDim, int kSharers = (kDim <= kWidestForOneWarp ? 1 : 4)>
struct DecodeShape : FlashShape<T, kDim, kMmaSize, kMmaSize, kSharers, false> {
  static constexpr int kColumnWarps = kSharers;
  static constexpr int kStreams = kSharers > 1 ? 1 : kDim <= 128 ? 4 : 2;
  static constexpr int kWarps = kStreams * kSharers;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kResidentBlocks = kSharers > 1 ? 2 : 4;
  static constexpr int kRingStart = kWorkBytes + kMmaSize * Tile<kDim>::kPitch;
  static constexpr int kResultFloats = kResultHeader + kDim;
};

template <typename Shape>
constexpr int kRingBytes = KeyStream<Shape>::kBytes;

/// Leaves a team's results in its ring, which it has finished with.
template <typename Shape>
__device__ __forceinline__ void stage_results(WarpAttention<Shape>& attention, std::byte* ring) {
  static_assert(kMmaSize * Shape::kResultFloats * sizeof(float) <= kRingBytes<Shape>);
  wait_for_team<Shape>();
#pragma unroll
  for (int slot = 0; slot < attention.kSlots; ++slot) {
    float* result = reinterpret_cast<float*>(ring) + attention.row_of(slot) * Shape::kResultFloats;
    const SoftmaxState state = attention.state(slot);
    if (lane_index() % 4 == 0 && warp_index() % Shape::kTeam == 0)
      *reinterpret_cast<SoftmaxState*>(result) = state;
    const auto output = attention.output(slot);
#pragma unroll
    for (int i = 0; i < output.kCount; i += 2) {
      *reinterpret_cast<float2*>(result + kResultHeader + attention.column_of(i)) = {output[i],
                                                                                     output[i + 1]};
    }
  }
}

template <typename T, int kDim>
__device__ __forceinline__ void show_partition(const AttendArgs& args, const Item& part,
                                               const Row& row, const MergedRow<kDim>& merged) {
  const PartitionOutputs& shown = args.partitions;
  const int64_t index =
      (int64_t{part.sequence} * args.heads.query_heads + row.head) * shown.count + part.index;
  merged.store_scaled(merged.state().normaliser(args),
                      static_cast<T*>(shown.outputs) + index * args.heads.head_dim);
  if (lane_index() != 0) return;
  shown.max_scores[index] = merged.state().largest * kLn2;
  shown.exp_sums[index] = merged.state().sum;
}

/// Merges the teams' results into the part's. `first_result` is that of the sequence's first part.
template <typename Shape>
__device__ __forceinline__ void finish_part(const DecodeParams& params, const Work& work,
                                            const Item& part, int first_result) {
  using T = typename Shape::Element;
  const AttendArgs& args = params.attention.args;
  const auto* staged = reinterpret_cast<const float*>(shared_memory() + Shape::kRingStart);
#pragma unroll 1
  for (int index = warp_index(); index < kMmaSize; index += Shape::kWarps) {
    const Row row = work.row(params.attention, index);
    if (!row.real) continue;
    const MergedRow<Shape::kDim> merged(staged + index * Shape::kResultFloats, Shape::kStreams,
                                        kRingBytes<Shape> / sizeof(float), args.heads.head_dim);
    if (part.index < args.partitions.count && work.span.key_len > 0) {
      show_partition<T>(args, part, row, merged);
    }
    if (part.count == 1) {
      merged.template store_output<T>(args, work, row);
    } else {
      merged.store_result(params.result(first_result + part.index, row));
    }
  }
}

template <typename Shape>
__device__ __forceinline__ void merge_parts(const DecodeParams& params, const Work& work, int count,
                                            int first_result) {
  const AttendArgs& args = params.attention.args;
#pragma unroll 1
  for (int index = warp_index(); index < kMmaSize; index += Shape::kWarps) {
    const Row row = work.row(params.attention, index);
    if (!row.real) continue;
    MergedRow<Shape::kDim>(params.result(first_result, row), count, params.part_floats(),
                           args.heads.head_dim)
        .template store_output<typename Shape::Element>(args, work, row);
  }
}

template <typename Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kResidentBlocks)
    decode_kernel(const __grid_constant__ DecodeParams decode) {
  const AttentionParams& params = decode.attention;
  const int tiles = params.args.heads.kv_heads * decode.row_tiles;
  const int item = static_cast<int>(blockIdx.x) / tiles;
  const int tile = static_cast<int>(blockIdx.x) % tiles;
  const Splitter splitter(decode);
  const Item part =
      find_item(params, item, [&](const SequenceSpan& span) { return splitter.count_parts(span); });
  if (part.sequence < 0) return;
  const int first_result = place_results(part.sequence - params.first_sequence, item - part.index);
  Work own = make_work(params, {.sequence = part.sequence,
                                .kv_head = tile / decode.row_tiles,
                                .first_row = tile % decode.row_tiles * kMmaSize,
                                .rows = kMmaSize});
  if (own.first_row >= own.span.query_len * params.group.value()) return;
  own.limit_to(splitter.keys_of(own.span, part));
  const Work& work = share_work(own);

  constexpr int kWarpQueries = kMmaSize / Shape::kWarps;
  const Tile<Shape::kDim> queries{shared_memory() + kWorkBytes};
  const int team = warp_index() / Shape::kTeam;
  std::byte* ring = shared_memory() + Shape::kRingStart + team * kRingBytes<Shape>;
  if (Shape::kTeam == 1 && decode.rotation.args.qkv.count > 0) {
    rotate_heads<Shape>(decode.rotation, work, queries);
  } else {
    copy_queries<kWarpQueries>(params, work, queries, warp_index() * kWarpQueries);
  }
  KeyStream<Shape> stream(params, work, ring, team, Shape::kStreams);
  WarpAttention<Shape> attention(params, work, 0);
  attention.run(queries, stream);
  stage_results(attention, ring);
  __syncthreads();
  finish_part<Shape>(decode, work, part, first_result);
  if (part.count > 1 && arrives_last(decode.arrivals + first_result * tiles + tile, part.count)) {
    merge_parts<Shape>(decode, work, part.count, first_result);
  }
}

/// Sets how the keys are cut, and returns the most parts that the batch has beyond one a sequence.
int64_t plan_parts(DecodeParams& decode, int resident_blocks) {
  const AttentionParams& params = decode.attention;
  const AttendArgs& args = params.args;
  const int max_keys = std::max(args.batch.max_key_len, 1);
  if (args.partition_len > 0) {
    // Unless the caller looks at the parts, joining neighbours changes only the rounding.
    const int asked = std::min(args.partition_len, max_keys);
    const int joined =
        args.partitions.count > 0 ? 1 : ceil_div(ceil_div(max_keys, asked), kMostParts);
    decode.part_keys = asked * joined;
    return int64_t{params.sequences} * (ceil_div(max_keys, decode.part_keys) - 1);
  }
  decode.even_parts = std::max(resident_blocks / (args.heads.kv_heads * decode.row_tiles), 1);
  const int most = std::clamp(round_up(max_keys, kMmaSize) / kLeastPartKeys, 1, kMostParts);
  return std::min(int64_t{params.sequences} * (most - 1), int64_t{decode.even_parts} - 1);
}

template <typename T, int kDim>
void launch_decode(const AttentionParams& params, const Queue& queue,
                   const RotateParams* rotation) {
  using Shape = DecodeShape<T, kDim>;
  constexpr int kSharedBytes = Shape::kRingStart + Shape::kStreams * kRingBytes<Shape> +
                               WarpAttention<Shape>::kExchangeBytes;
  const HeadLayout& heads = params.args.heads;
  DecodeParams decode{.attention = params,
                      .row_tiles = ceil_div(params.max_query_len * params.group.value(), kMmaSize),
                      .result_floats = kResultHeader + round_up(heads.head_dim, 8)};
  if (rotation != nullptr) decode.rotation = *rotation;
  const int64_t extra_parts =
      plan_parts(decode, queue.resident_blocks(kSharedBytes, Shape::kResidentBlocks));
  const int64_t parts = params.sequences + extra_parts;

  const int64_t stored_parts = std::min(parts, 2 * extra_parts);
  const int tiles = heads.kv_heads * decode.row_tiles;
  const Buffer results = queue.scratch(stored_parts * decode.part_floats() * sizeof(float));
  const Buffer arrivals = queue.counters(stored_parts * tiles);
  decode.results = reinterpret_cast<float*>(results.get());
  decode.arrivals = reinterpret_cast<unsigned*>(arrivals.get());
  launch(decode_kernel<Shape>,
         LaunchShape{
             .grid = dim3(parts * tiles), .threads = Shape::kThreads, .shared_bytes = kSharedBytes},
         queue.stream(), decode);
}

}  // namespace

void attend_decode(const AttentionParams& params, const Queue& queue,
                   const RotateParams* rotation) {
  with_padded_head(params.args, [&]<typename T>(T, auto size) {
    launch_decode<T, size()>(params, queue, rotation);
  });
}

}  // namespace lockstep::cuda
