// Attention whose bits do not depend on the batch. Keys are cut into spans by their position. Each
// span has a softmax of its own, and the spans are folded together in order: as a block goes
// through them, or afterwards if several blocks shared them. One kernel serves prefill and decode,
// so the compiler cannot round the two differently.

#include <algorithm>

#include "core/arithmetic.h"
#include "kernels/cuda/attention/rotate_heads.cuh"
#include "kernels/cuda/attention/split.cuh"
#include "kernels/cuda/handover.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kSpanKeys = 256;
constexpr int kWarps = 4;
constexpr int kResidentBlocks = 2;

/// A warp holds a span's sums and the total, so it has at most 144 columns.
template <typename T, int kDim,
          int kSharers = (kDim <= 128   ? 1
                          : kDim <= 256 ? 2
                                        : 4)>
struct SpanShape : FlashShape<T, kDim, kMmaSize, 64 / kSharers, kWarps, false> {
  static constexpr int kColumnWarps = kSharers;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kRows = kWarps / kSharers * kMmaSize;
  static constexpr int kRingStart = kWorkBytes + kRows * Tile<kDim>::kPitch;
};

struct SpanParams {
  AttentionParams attention;
  bool decodes = false;  ///< A sequence's items are then parts of its keys, and not tiles of rows.
  int row_tiles = 1;     ///< For each item and KV head.
  int even_parts = 0;    ///< About how many to cut the batch into. With 0, nothing is cut.
  int most_stored = 0;   ///< The spans that `results` has room for.
  int result_floats = 0;
  float* results = nullptr;  ///< [spans, heads, result_floats]
  unsigned* arrivals = nullptr;
  RotateParams rotation;  ///< It has no tokens if the queries and the cache are ready.

  __device__ float* result(int span, const Row& row) const {
    return results + (int64_t{span} * attention.args.heads.query_heads + row.head) * result_floats;
  }
};

/// Takes a span into a row's total. Nothing here is left for the compiler to fuse.
class Fold {
 public:
  __device__ __forceinline__ Fold(SoftmaxState& total, const SoftmaxState& span) {
    const float largest = fmaxf(total.largest, span.largest);
    kept_ = ptx::exp2(total.largest - softmax_base(largest));
    added_ = ptx::exp2(span.largest - softmax_base(largest));
    total = {largest, (*this)(total.sum, span.sum)};
  }

  __device__ float operator()(float total, float value) const {
    return fmaf(total, kept_, value * added_);
  }

 private:
  float kept_ = 0;
  float added_ = 0;
};

/// Shares out decodes' spans by the batch's real lengths. A whole warp makes each call.
class SpanDealer {
 public:
  __device__ __forceinline__ explicit SpanDealer(const SpanParams& params)
      : params_(params.attention) {
    if (params.even_parts == 0) return;
    const int end = params_.first_sequence + params_.sequences;
    const int total = sum_up_to(end, [&](const SequenceSpan& span) { return spans(span).count; });
    part_spans_ = max((total + params.even_parts - 1) / params.even_parts, 1);
    if (stored_before(end) > params.most_stored) part_spans_ = kUnbounded;
  }

  __device__ __forceinline__ Range spans(const SequenceSpan& span) const {
    const KeyRange keys = kept_keys(params_, span);
    const int first = keys.begin / kSpanKeys;
    return {first, (keys.end + kSpanKeys - 1) / kSpanKeys - first};
  }

  __device__ int count_parts(const SequenceSpan& span) const {
    return max(spans(span).count / part_spans_, 1);
  }

  __device__ __forceinline__ KeyRange keys_of(const SequenceSpan& span, const Item& part) const {
    const Range all = spans(span);
    const auto start = [&](int index) {
      return (all.first + all.count * index / part.count) * kSpanKeys;
    };
    return {start(part.index), start(part.index + 1)};
  }

  /// Only sequences of several parts store their spans.
  __device__ __forceinline__ int stored_before(int sequence) const {
    return sum_up_to(sequence, [&](const SequenceSpan& span) {
      return count_parts(span) > 1 ? spans(span).count : 0;
    });
  }

 private:
  template <typename Term>
  __device__ __forceinline__ int sum_up_to(int end, Term term) const {
    int sum = 0;
#pragma unroll 1
    for (int i = params_.first_sequence + lane_index(); i < end; i += kWarpSize) {
      sum += term(params_.args.batch.sequences[i]);
    }
    return warp_reduce(sum, Sum{});
  }

  const AttentionParams& params_;
  int part_spans_ = kUnbounded;
};

/// What turns a row's total into its output. With `reports`, this thread writes its log-sum-exp.
__device__ __forceinline__ float finish_row(const AttendArgs& args, const Work& work,
                                            const Row& row, SoftmaxState total, bool reports) {
  const float decay = total.add_sink(args, row);
  if (reports) total.store_log_sum_exp(args, work, row);
  return decay * total.normaliser(args);
}

/// A warp's rows, over the block's spans.
template <typename Shape>
class SpanWalk {
  using Attention = WarpAttention<Shape>;
  static constexpr int kShare = Shape::kDim / Shape::kColumnWarps / 4;

 public:
  __device__ SpanWalk(const SpanParams& params, const Work& work)
      : params_(params), work_(work), attention_(params.attention, work, first_row()) {}

  /// With `stores`, span s goes to the results, at `s + offset`, and not into the total.
  __device__ __forceinline__ void run(Tile<Shape::kDim> queries, KeyStream<Shape>& stream,
                                      bool stores, int offset) {
    const bool busy =
        work_.first_row + first_row() < work_.span.query_len * params_.attention.group.value();
    attention_.await_queries();
    while (!stream.done()) {
      const int span = stream.first_key() / kSpanKeys;
      attention_.add_tile(queries, stream, busy);
      if (!busy || (!stream.done() && stream.first_key() / kSpanKeys == span)) continue;
#pragma unroll
      for (int slot = 0; slot < Attention::kSlots; ++slot) {
        stores ? store(slot, span + offset) : fold(slot);
      }
      attention_.restart();
    }
    if (stores) return;
#pragma unroll
    for (int slot = 0; slot < Attention::kSlots; ++slot) write_output(slot);
  }

 private:
  __device__ static int first_row() { return warp_index() / Shape::kColumnWarps * kMmaSize; }
  __device__ static bool leads_row() { return Attention::column_of(0) == 0; }
  __device__ Row row(int slot) const {
    return work_.row(params_.attention, attention_.row_of(slot));
  }

  __device__ __forceinline__ void fold(int slot) {
    const Fold add(states_[slot], attention_.state(slot));
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      totals_[slot][i] = add(totals_[slot][i], attention_.output(slot)[i]);
    }
  }

  __device__ __forceinline__ void store(int slot, int place) {
    const SoftmaxState state = attention_.state(slot);
    const Row own = row(slot);
    if (!own.real) return;
    float* result = params_.result(place, own);
    if (leads_row()) *reinterpret_cast<SoftmaxState*>(result) = state;
    const auto output = attention_.output(slot);
#pragma unroll
    for (int i = 0; i < kShare; i += 2) {
      const int at = kResultHeader + Attention::column_of(i);
      if (at >= params_.result_floats) continue;
      *reinterpret_cast<float2*>(result + at) = {output[i], output[i + 1]};
    }
  }

  __device__ __forceinline__ void write_output(int slot) const {
    using T = typename Shape::Element;
    const AttendArgs& args = params_.attention.args;
    const Row own = row(slot);
    if (!own.real) return;
    const float factor = finish_row(args, work_, own, states_[slot], leads_row());
    T* out = work_.address<T>(args.out, own);
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      const int d = Attention::column_of(i);
      if (d < args.heads.head_dim) out[d] = static_cast<T>(totals_[slot][i] * factor);
    }
  }

  const SpanParams& params_;
  const Work& work_;
  Attention attention_;
  SoftmaxState states_[Attention::kSlots];
  float totals_[Attention::kSlots][kShare] = {};
};

/// Folds a row's stored spans, with the row spread over a warp.
template <typename T, int kDim>
__device__ __forceinline__ void fold_stored(const SpanParams& params, const Work& work,
                                            const Row& row, Range stored) {
  const AttendArgs& args = params.attention.args;
  SoftmaxState state;
  float totals[kDim / kWarpSize] = {};
  const auto for_each = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kDim / kWarpSize; ++i) {
      if (const int d = i * kWarpSize + lane_index(); d < args.heads.head_dim) visit(totals[i], d);
    }
  };
#pragma unroll(kDim <= kWidestForOneWarp ? 8 : 2)
  for (int span = 0; span < stored.count; ++span) {
    const float* result = params.result(stored.first + span, row);
    const Fold add(state, {result[0], result[1]});
    for_each([&](float& total, int d) { total = add(total, result[kResultHeader + d]); });
  }
  const float factor = finish_row(args, work, row, state, lane_index() == 0);
  T* out = work.address<T>(args.out, row);
  for_each([&](float& total, int d) { out[d] = static_cast<T>(total * factor); });
}

template <typename Shape>
__global__ void __launch_bounds__(Shape::kThreads, kResidentBlocks)
    spans_kernel(const __grid_constant__ SpanParams params) {
  const AttentionParams& attention = params.attention;
  const int tiles = attention.args.heads.kv_heads * params.row_tiles;
  const int number = static_cast<int>(blockIdx.x) / tiles;
  const int tile = static_cast<int>(blockIdx.x) % tiles;
  const SpanDealer dealer(params);
  const Item item = find_item(attention, number, [&](const SequenceSpan& span) {
    if (params.decodes) return dealer.count_parts(span);
    return (span.query_len * attention.group.value() + Shape::kRows - 1) / Shape::kRows;
  });
  if (item.sequence < 0) return;
  // A causal sequence's last rows have the most keys, so they start first.
  const int row_tile = params.decodes ? tile % params.row_tiles : item.count - 1 - item.index;
  Work own = make_work(attention, {.sequence = item.sequence,
                                   .kv_head = tile / params.row_tiles,
                                   .first_row = row_tile * Shape::kRows,
                                   .rows = Shape::kRows});
  if (own.span.query_len == 0) return;
  const bool stores = params.decodes && item.count > 1;
  const Range spans = dealer.spans(own.span);
  const Range stored{stores ? dealer.stored_before(item.sequence) : 0, spans.count};
  if (stores) own.limit_to(dealer.keys_of(own.span, item));
  const Work& work = share_work(own);

  constexpr int kWarpQueries = Shape::kRows / kWarps;
  const Tile<Shape::kDim> queries{shared_memory() + kWorkBytes};
  if (Shape::kDim <= kWidestForOneWarp && params.rotation.args.qkv.count > 0) {
    rotate_heads<Shape>(params.rotation, work, queries);
  } else {
    copy_queries<kWarpQueries>(attention, work, queries, warp_index() * kWarpQueries);
  }
  KeyStream<Shape> stream(attention, work, shared_memory() + Shape::kRingStart, 0, 1);
  SpanWalk<Shape>(params, work).run(queries, stream, stores, stored.first - spans.first);
  if (!stores) return;

  const int place = place_results(item.sequence - attention.first_sequence, number - item.index);
  if (!arrives_last(params.arrivals + place * tiles + tile, item.count)) return;
#pragma unroll 1
  for (int index = warp_index(); index < Shape::kRows; index += kWarps) {
    const Row row = work.row(attention, index);
    if (row.real) fold_stored<typename Shape::Element, Shape::kDim>(params, work, row, stored);
  }
}

template <typename Shape>
void launch_spans(const AttentionParams& attention, const Queue& queue,
                  const RotateParams* rotation) {
  constexpr int kSharedBytes =
      Shape::kRingStart + KeyStream<Shape>::kBytes + WarpAttention<Shape>::kExchangeBytes;
  const AttendArgs& args = attention.args;
  SpanParams params{.attention = attention,
                    .decodes = attention.max_query_len == 1,
                    .result_floats = kResultHeader + round_up(args.heads.head_dim, 8)};
  if (rotation != nullptr) params.rotation = *rotation;
  if (params.decodes) params.row_tiles = ceil_div(attention.group.value(), Shape::kRows);
  const int tiles = args.heads.kv_heads * params.row_tiles;
  const size_t span_bytes = sizeof(float) * args.heads.query_heads * params.result_floats;
  const int64_t longest = ceil_div(std::max(args.batch.max_key_len, 1), kSpanKeys);

  // A sparse pattern may skip a whole span, which would then leave no result.
  int64_t extra_parts = 0;
  if (params.decodes && longest > 1 && args.score.sparsity.vert_stride <= 1) {
    params.even_parts = std::max(queue.resident_blocks(kSharedBytes, kResidentBlocks) / tiles, 1);
    params.most_stored = static_cast<int>(
        std::min<int64_t>(queue.scratch_bytes() / span_bytes, attention.sequences * longest));
    extra_parts = std::min<int64_t>(attention.sequences * (longest - 1), params.even_parts - 1);
  }
  const Buffer results = queue.scratch(params.most_stored * span_bytes);
  const Buffer arrivals = queue.counters(2 * extra_parts * tiles);
  params.results = reinterpret_cast<float*>(results.get());
  params.arrivals = reinterpret_cast<unsigned*>(arrivals.get());
  const int64_t items =
      params.decodes ? attention.sequences + extra_parts : most_row_tiles(attention, Shape::kRows);
  launch(spans_kernel<Shape>, LaunchShape{dim3(items * tiles), Shape::kThreads, kSharedBytes},
         queue.stream(), params);
}

}  // namespace

void attend_spans(const AttentionParams& params, const Queue& queue, const RotateParams* rotation) {
  with_padded_head(params.args, [&]<typename T>(T, auto size) {
    launch_spans<SpanShape<T, size()>>(params, queue, rotation);
  });
}

}  // namespace lockstep::cuda
