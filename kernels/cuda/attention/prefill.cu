#include "kernels/cuda/attention/flash.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;

/// With 32 rows a warp, each read of shared memory feeds twice the arithmetic, but only plain
/// kernels have the registers for that. Every shape leaves room for two blocks on a multiprocessor
/// of an A100.
template <typename T, int kDim, bool kPlain>
using PrefillShape =
    FlashShape<T, kDim, (kPlain && kDim <= 128 ? 32 : 16), (kDim <= 128 ? 64 : 32), kWarps, kPlain>;

/// The warps share 32 rows, and split the columns. It just fits the 99 KiB of the smaller chips.
template <typename T>
struct WideShape : FlashShape<T, kWidestHead, 32, kMmaSize, kWarps, false> {
  static constexpr int kColumnWarps = kWarps;
};

template <typename Shape>
constexpr int kBlockRows = kWarps / Shape::kColumnWarps * Shape::kWarpRows;
template <typename Shape>
constexpr int kRingStart = kWorkBytes + kBlockRows<Shape> * Tile<Shape::kDim>::kPitch;

/// Leaves a warp's normalised rows in the tile, where its queries were.
template <typename Shape>
__device__ __forceinline__ void stage_output(const AttentionParams& params, const Work& work,
                                             WarpAttention<Shape>& attention,
                                             Tile<Shape::kDim> tile) {
#pragma unroll
  for (int slot = 0; slot < attention.kSlots; ++slot) {
    const Row row = work.row(params, attention.row_of(slot));
    SoftmaxState state = attention.state(slot);
    const float decay = state.add_sink(params.args, row);
    const float factor = decay * state.normaliser(params.args);
    const auto output = attention.output(slot);
#pragma unroll
    for (int i = 0; i < output.kCount; i += 2) {
      const int chunk = Shape::kColumnWarps == 1 ? i / 2 : attention.column_of(i) / 8;
      reinterpret_cast<uint32_t*>(tile.chunk(attention.row_of(slot), chunk))[lane_index() % 4] =
          pack_pair<typename Shape::Element>(output[i] * factor, output[i + 1] * factor);
    }
    if (row.real && attention.column_of(0) == 0) state.store_log_sum_exp(params.args, work, row);
  }
  if constexpr (Shape::kColumnWarps == 1) {
    __syncwarp();
  } else {
    wait_for_team<Shape>();
  }
}

template <int kRows, int kDim>
__device__ __forceinline__ void store_rows(const AttentionParams& params, const Work& work,
                                           Tile<kDim> tile, int first_row) {
  const int head_dim = params.args.heads.head_dim;
  const int lane = lane_index() % kLanesPerRow;
#pragma unroll 1
  for (int index = first_row + lane_index() / kLanesPerRow; index < first_row + kRows;
       index += kRowsPerPass) {
    const Row row = work.row(params, index);
    if (!row.real) continue;
    auto* to = work.address<uint16_t>(params.args.out, row);
    if (params.out_format.aligned) {
#pragma unroll 1
      for (int chunk = lane; chunk * 8 < head_dim; chunk += kLanesPerRow) {
        reinterpret_cast<uint4*>(to)[chunk] = *reinterpret_cast<uint4*>(tile.chunk(index, chunk));
      }
    } else {
#pragma unroll 1
      for (int d = lane; d < head_dim; d += kLanesPerRow) {
        to[d] = reinterpret_cast<uint16_t*>(tile.chunk(index, d / 8))[d % 8];
      }
    }
  }
}

template <typename Shape>
__global__ void __launch_bounds__(kThreads, 2)
    prefill_kernel(const __grid_constant__ AttentionParams params) {
  constexpr int kRows = kBlockRows<Shape>;
  const int block = static_cast<int>(blockIdx.x);
  const int kv_heads = params.args.heads.kv_heads;
  const Item tile = find_item(params, block / kv_heads, [&](const SequenceSpan& span) {
    return (span.query_len * params.group.value() + kRows - 1) / kRows;
  });
  if (tile.sequence < 0) return;
  // A causal sequence's last rows have the most keys, so they start first.
  const Work& work =
      share_work(make_work(params, {.sequence = tile.sequence,
                                    .kv_head = block % kv_heads,
                                    .first_row = (tile.count - 1 - tile.index) * kRows,
                                    .rows = kRows}));

  const Tile<Shape::kDim> queries{shared_memory() + kWorkBytes};
  constexpr int kMovedRows = kRows / kWarps;
  const int first_row = warp_index() * kMovedRows;
  copy_queries<kMovedRows>(params, work, queries, first_row);
  KeyStream<Shape> stream(params, work, shared_memory() + kRingStart<Shape>, 0, 1);
  WarpAttention<Shape> attention(params, work, Shape::kColumnWarps == 1 ? first_row : 0);
  attention.run(queries, stream);
  stage_output(params, work, attention, queries);
  store_rows<kMovedRows>(params, work, queries, first_row);
}

template <typename Shape>
void launch_prefill(const AttentionParams& params, const Queue& queue) {
  const int64_t tiles = most_row_tiles(params, kBlockRows<Shape>);
  launch(prefill_kernel<Shape>,
         LaunchShape{.grid = dim3(tiles * params.args.heads.kv_heads),
                     .threads = kThreads,
                     .shared_bytes = kRingStart<Shape> + KeyStream<Shape>::kBytes +
                                     WarpAttention<Shape>::kExchangeBytes},
         queue.stream(), params);
}

/// Takes the first head size that is large enough.
template <typename T, bool kPlain, int kDim, int... kLarger>
void launch_fitting(const AttentionParams& params, const Queue& queue) {
  if constexpr (sizeof...(kLarger) > 0) {
    if (params.args.heads.head_dim > kDim) {
      return launch_fitting<T, kPlain, kLarger...>(params, queue);
    }
  }
  launch_prefill<PrefillShape<T, kDim, kPlain>>(params, queue);
}

bool is_plain(const AttentionParams& params) {
  const ScoreOptions& score = params.args.score;
  return params.cache_format.aligned && !params.cache_format.fp8 && score.scale > 0 &&
         score.softcap <= 0 && score.alibi_slopes == nullptr && score.relative_bias == nullptr &&
         score.mask.data == nullptr && score.sparsity.vert_stride <= 1;
}

}  // namespace

void attend_prefill(const AttentionParams& params, const Queue& queue) {
  with_half_type(params.args.query.dtype, [&]<typename T>(T) {
    if (params.args.heads.head_dim > kWidestForOneWarp) {
      launch_prefill<WideShape<T>>(params, queue);
    } else if (is_plain(params)) {
      launch_fitting<T, true, 32, 64, 80, 96, 128, 160, 192, 224, 256>(params, queue);
    } else {
      launch_fitting<T, false, 64, 128, 256>(params, queue);
    }
  });
}

}  // namespace lockstep::cuda
