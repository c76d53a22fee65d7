// The sparse indexer: one kernel scores the keys of some tokens, and another chooses among them.

#include "kernels/cuda/attention/tile.cuh"
#include "kernels/cuda/latents/operations.h"
#include "kernels/cuda/rows.cuh"
#include "kernels/cuda/sampling/logits.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kWarps = kMostIndexHeads / kMmaSize;
constexpr int kThreads = kWarps * kWarpSize;
/// Fewer keys are not worth a block's copy of the queries.
constexpr int kLeastBlockKeys = 512;

using IndexTile = Tile<kLargestIndexHead>;
constexpr int kTileBytes = kMmaSize * IndexTile::kPitch;
/// Shared memory has the queries, two tiles of keys for each warp, and the heads' weights.
constexpr int kKeysStart = kWarps * kTileBytes;
constexpr int kWeightsStart = kKeysStart + 2 * kWarps * kTileBytes;

/// For one turn of the tokens, each of which is a place in the grid's x.
struct IndexParams {
  ChooseKeysArgs args;
  int first_token = 0;
  Divisor block_size;
  RowFormat query_format;
  RowFormat key_format;

  __device__ int token() const { return first_token + row_index(); }
  __device__ float* scores() const {
    return args.scores + int64_t{row_index()} * args.batch.max_key_len;
  }
};

/// The keys that the block's token sees: none, if its row belongs to no sequence.
struct SeenKeys {
  int count = 0;
  int first_slot = 0;
  const int32_t* table = nullptr;

  /// A whole warp calls this.
  __device__ __forceinline__ explicit SeenKeys(const IndexParams& params) {
    const SequenceBatch& batch = params.args.batch;
    const auto query_in = [&](const SequenceSpan& span) { return params.token() - span.first_row; };
#pragma unroll 1
    for (int first = 0; first < batch.count; first += kWarpSize) {
      const SequenceSpan& own = batch.sequences[min(first + lane_index(), batch.count - 1)];
      const int lane = first_lane(query_in(own) >= 0 && query_in(own) < own.query_len);
      if (lane < 0) continue;
      const SequenceSpan& span = batch.sequences[first + lane];
      count = span.key_len - span.query_len + query_in(span) + 1;
      first_slot = span.first_slot;
      table = batch.block_tables + span.table_offset;
      return;
    }
  }

  __device__ int block_of(const IndexParams& params, int key) const {
    return table[params.block_size.quotient(first_slot + key)];
  }
  __device__ int place_of(const IndexParams& params, int key) const {
    return params.block_size.remainder(first_slot + key);
  }
};

/// Each warp streams tiles of its own. The keys are a product's rows, and the heads its columns.
template <typename T>
class KeyScorer {
 public:
  __device__ KeyScorer(const IndexParams& params, const SeenKeys& keys)
      : params_(params), keys_(keys) {}

  __device__ __forceinline__ void run() const {
    const int stride = static_cast<int>(gridDim.y) * kWarps * kMmaSize;
    int first = (static_cast<int>(blockIdx.y) * kWarps + warp_index()) * kMmaSize;
    fetch_queries();
    fetch_keys(first, 0);
    ptx::wait_copies<1>();
    __syncthreads();
#pragma unroll 1
    for (int slot = 0; first < keys_.count; first += stride, slot = 1 - slot) {
      ptx::wait_copies<0>();
      if (params_.key_format.fp8) {
        widen_rows<kMmaSize>(tile(slot), 0, Fp8Widener<T>(params_.args.cache.dtype));
      }
      __syncwarp();
      fetch_keys(first + stride, 1 - slot);
      score(first, tile(slot));
    }
  }

 private:
  __device__ static IndexTile queries() { return {shared_memory()}; }
  __device__ static IndexTile tile(int slot) {
    return {shared_memory() + kKeysStart + (2 * warp_index() + slot) * kTileBytes};
  }
  __device__ static float* weights() {
    return reinterpret_cast<float*>(shared_memory() + kWeightsStart);
  }
  __device__ int heads() const { return params_.args.weights.width; }

  __device__ __forceinline__ void fetch_queries() const {
    const int head = warp_index() * kMmaSize + lane_index() % kMmaSize;
    const RowFormat& format = params_.query_format;
    const auto* row =
        reinterpret_cast<const std::byte*>(row_start<T>(params_.args.queries, params_.token()));
    copy_rows<kMmaSize>(queries(), warp_index() * kMmaSize,
                        {row + min(head, heads() - 1) * format.bytes, head < heads()},
                        {.bytes = format.bytes, .aligned = format.aligned});
    ptx::commit_copies();
    if (lane_index() >= kMmaSize) return;
    weights()[head] =
        head < heads() ? row_start<float>(params_.args.weights, params_.token())[head] : 0;
  }

  __device__ __forceinline__ void fetch_keys(int first, int slot) const {
    if (first < keys_.count) {
      const int wanted = first + lane_index() % kMmaSize;
      const int key = min(wanted, keys_.count - 1);
      const PagedTensor& tensor = params_.args.cache.keys;
      const int64_t element = keys_.block_of(params_, key) * tensor.block_stride +
                              keys_.place_of(params_, key) * tensor.slot_stride;
      const auto* row =
          static_cast<const std::byte*>(tensor.data) + element * (params_.key_format.fp8 ? 1 : 2);
      copy_rows<kMmaSize>(tile(slot), 0, {row, wanted == key}, params_.key_format);
    }
    ptx::commit_copies();
  }

  __device__ __forceinline__ void score(int first, IndexTile keys) const {
    const int lane = lane_index();
    const int key_start = IndexTile::offset(lane % 16, lane / 16);
    uint32_t a[kLargestIndexHead / kMmaSize][4];
#pragma unroll
    for (int d = 0; d < kLargestIndexHead / kMmaSize; ++d) {
      ptx::load_matrices(a[d], keys.beyond(key_start, 0, 2 * d));
    }
    float totals[2] = {};
#pragma unroll 1
    for (int head = 0; head < heads(); head += kMmaSize) {
      const int query_start = IndexTile::offset(head + lane / 16 * 8 + lane % 8, lane / 8 % 2);
      float dots[2][4] = {};
#pragma unroll
      for (int d = 0; d < kLargestIndexHead / kMmaSize; ++d) {
        uint32_t b[4];
        ptx::load_matrices(b, queries().beyond(query_start, 0, 2 * d));
        ptx::mma<T>(dots[0], a[d], b[0], b[1]);
        ptx::mma<T>(dots[1], a[d], b[2], b[3]);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float weight = weights()[head + i / 4 * 8 + lane % 4 * 2 + i % 2];
        totals[i / 2 % 2] += weight * fmaxf(dots[i / 4][i % 4], 0);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = warp_reduce<4>(totals[half], Sum{});
      const int key = first + half * 8 + lane / 4;
      if (lane % 4 == 0 && key < keys_.count) params_.scores()[key] = total;
    }
  }

  const IndexParams& params_;
  const SeenKeys& keys_;
};

template <typename T>
__global__ void __launch_bounds__(kThreads, 3)
    score_keys_kernel(const __grid_constant__ IndexParams params) {
  const SeenKeys keys(params);
  const bool has_keys = static_cast<int>(blockIdx.y) * kWarps * kMmaSize < keys.count;
  if (keys.count > params.args.limit && has_keys) KeyScorer<T>(params, keys).run();
}

/// Lists the keys above a cut, and the first of those at it. Each warp has a run of the keys.
class KeyLister {
 public:
  __device__ KeyLister(const RunsOfLogits& scores, uint32_t cut) : scores_(scores), cut_(cut) {}

  /// Calls `visit(key, place)` for each that is chosen. The whole block calls this.
  template <typename Visitor>
  __device__ __forceinline__ void list(int ties, Visitor visit) const {
    Counts before = of_earlier_warps();
    for_each([&](int key, unsigned above, unsigned equal) {
      const unsigned lower = (1U << lane_index()) - 1;
      const int tied = before.equal + __popc(equal & lower);
      const unsigned chosen = tied < ties ? above | equal : above;
      if ((chosen >> lane_index() & 1) != 0) {
        visit(key, before.above + __popc(above & lower) + min(tied, ties));
      }
      before.add(above, equal);
    });
  }

 private:
  struct Counts {
    int above = 0;
    int equal = 0;

    __device__ void add(unsigned lanes_above, unsigned lanes_equal) {
      above += __popc(lanes_above);
      equal += __popc(lanes_equal);
    }
  };

  /// Gives each lane a key, and says which lanes' keys are above the cut, and which at it.
  template <typename Visitor>
  __device__ __forceinline__ void for_each(Visitor visit) const {
    const int run = scores_.run_tokens;
    const int end = min((warp_index() + 1) * run, scores_.count);
#pragma unroll 1
    for (int first = warp_index() * run; first < end; first += kWarpSize) {
      const int key = first + lane_index();
      const uint32_t own = key < end ? order_key(scores_.data[key]) : 0;
      const unsigned above = __ballot_sync(kWholeWarp, own > cut_);
      visit(key, above, __ballot_sync(kWholeWarp, key < end && own == cut_));
    }
  }

  __device__ __forceinline__ Counts of_earlier_warps() const {
    Counts own;
    for_each([&](int /*key*/, unsigned above, unsigned equal) { own.add(above, equal); });
    Weight* per_warp = sample_shared().per_warp;
    if (lane_index() == 0) per_warp[warp_index()] = Weight(own.above) << 32 | own.equal;
    __syncthreads();
    const Weight sum = warp_reduce(lane_index() < warp_index() ? per_warp[lane_index()] : 0, Sum{});
    return {static_cast<int>(sum >> 32), static_cast<int>(sum & 0xffffffffU)};
  }

  const RunsOfLogits& scores_;
  uint32_t cut_;
};

__global__ void __launch_bounds__(kSampleThreads)
    choose_keys_kernel(const __grid_constant__ IndexParams params) {
  const ChooseKeysArgs& args = params.args;
  const SeenKeys keys(params);
  const int first = params.token() * args.limit;
  if (thread_index() == 0) {
    args.spans[params.token()] = {.first_row = params.token(),
                                  .query_len = min(keys.count, 1),
                                  .key_len = min(keys.count, args.limit),
                                  .table_offset = first};
  }
  const auto choose = [&](int key, int place) {
    args.slots[first + place] =
        keys.block_of(params, key) * args.cache.block_size + keys.place_of(params, key);
  };
  if (keys.count <= args.limit) {
#pragma unroll 1
    for (int key = thread_index(); key < keys.count; key += kSampleThreads) choose(key, key);
    return;
  }
  const RunsOfLogits scores{params.scores(), keys.count,
                            (keys.count + kSampleThreads - 1) / kSampleThreads * kWarpSize};
  const auto for_entries = [&](auto add) {
    scores.for_run(warp_index(), [&](int, float score) { add(Entry{order_key(score), 1}); });
  };
  const Cut cut = select_key(for_entries, [&](Weight) { return static_cast<Weight>(args.limit); });
  KeyLister(scores, cut.key).list(args.limit - static_cast<int>(cut.above), choose);
}

}  // namespace

void choose_keys(const ChooseKeysArgs& args, const Queue& queue) {
  const Rows& queries = args.queries;
  require_cache_type(args.cache.dtype, queries.dtype);
  const int dim = args.head_dim();
  IndexParams params{.args = args,
                     .block_size = Divisor(args.cache.block_size),
                     .query_format = {.bytes = dim * 2,
                                      .aligned = is_aligned(16, queries.data, queries.dtype,
                                                            {dim, queries.stride})},
                     .key_format = {.bytes = dim * static_cast<int>(size_of(args.cache.dtype)),
                                    .fp8 = is_fp8(args.cache.dtype),
                                    .aligned = is_aligned(16, args.cache, dim)}};
  const int most_keys = std::max(args.batch.max_key_len, 1);
  const auto turn = static_cast<int>(std::min<int64_t>(args.score_room / most_keys, queries.count));
  for (; params.first_token < queries.count; params.first_token += turn) {
    const int tokens = std::min(turn, queries.count - params.first_token);
    // Enough blocks for several waves, since the tokens' lengths differ.
    const int splits = std::min(ceil_div(most_keys, kLeastBlockKeys),
                                ceil_div(16 * queue.multiprocessors(), tokens));
    with_half_type(queries.dtype, [&]<typename T>(T) {
      launch(score_keys_kernel<T>,
             LaunchShape{.grid = dim3(tokens, splits),
                         .threads = kThreads,
                         .shared_bytes = kWeightsStart + kMostIndexHeads * sizeof(float)},
             queue.stream(), params);
    });
    launch(
        choose_keys_kernel,
        LaunchShape{
            .grid = dim3(tokens), .threads = kSampleThreads, .shared_bytes = sizeof(SampleShared)},
        queue.stream(), params);
  }
}

}  // namespace lockstep::cuda
