// A block keeps some columns of one head's matrix in registers through a whole span. The matrix is
// stored column by column, and `kLanes` lanes share each, four keys at a time.

#include "kernels/cuda/rows.cuh"
#include "kernels/cuda/states/operations.h"
#include "kernels/cuda/states/stored_state.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kQuads = 4;    ///< Runs of four keys in a thread.
constexpr int kColumns = 2;  ///< In a thread.
constexpr int kStaged = 16;  ///< Tokens in shared memory.

using Quad = Vector<float, 4>;

/// One token, as a block needs it. Keys and columns past the head's own are 0.
template <int kLanes>
struct Token {
  static constexpr int kKeys = 4 * kQuads * kLanes;
  static constexpr int kBlockColumns = kThreads / kLanes * kColumns;

  alignas(16) float query[kKeys];
  float key[kKeys];
  float value[kBlockColumns];
  float decay;
  float gain;
};

struct ScanParams {
  ScanArgs args;
  StoredStates states;
  // What `StateHeads` works out.
  int key_width = 0;
  int tail_size = 0;
  int column_size = 0;
};

/// One warp reads a token's row, and does what is the same for all columns.
template <int kLanes>
__device__ __forceinline__ void stage(const ScanParams& params, int row, int head, int first_column,
                                      Token<kLanes>& token) {
  constexpr int kEach = Token<kLanes>::kKeys / kWarpSize;
  const ScanArgs& args = params.args;
  const StateHeads& heads = args.heads;
  const bool delta = args.rule == StateRule::delta;
  const int key_head = (heads.first_head + head) / heads.group - heads.first_head / heads.group;
  const float* all = row_start<float>(args.qkv, row);
  float query[kEach];
  float key[kEach];
  float query_scale = 0;
  float key_scale = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int k = i * kWarpSize + lane_index();
    query[i] = k < heads.key_dim ? all[key_head * heads.key_dim + k] : 0;
    key[i] = k < heads.key_dim ? all[params.key_width + key_head * heads.key_dim + k] : 0;
    query_scale += query[i] * query[i];
    key_scale += key[i] * key[i];
  }
  if (lane_index() < Token<kLanes>::kBlockColumns) {
    const int column = first_column + lane_index();
    token.value[lane_index()] =
        column < heads.value_dim ? all[2 * params.key_width + head * heads.value_dim + column] : 0;
  }
  if (lane_index() == 0) {
    const float* gates = row_start<float>(args.gates, row);
    const float x = gates[head] + args.step_bias[head];
    float step = x > 30 ? x : log1pf(__expf(x));
    step =
        step < args.least_step ? args.least_step : (step > args.most_step ? args.most_step : step);
    token.decay = expf(args.rate[head] * step);
    token.gain = delta ? __fdividef(1, 1 + __expf(-gates[heads.value_heads + head])) : step;
  }
  if (delta) {
    query_scale =
        rsqrtf((warp_reduce(query_scale, Sum()) + 1e-6F) * static_cast<float>(heads.key_dim));
    key_scale = rsqrtf(warp_reduce(key_scale, Sum()) + 1e-6F);
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    token.query[i * kWarpSize + lane_index()] = delta ? query[i] * query_scale : query[i];
    token.key[i * kWarpSize + lane_index()] = delta ? key[i] * key_scale : key[i];
  }
}

template <int kLanes>
__device__ __forceinline__ int first_key(int quad) {
  return 4 * (quad * kLanes + thread_index() % kLanes);
}

/// A column's product with a staged query or key.
template <int kLanes>
__device__ __forceinline__ float dot(const Quad (&column)[kQuads], const Quad (&other)[kQuads]) {
  float sums[4] = {};
#pragma unroll
  for (int quad = 0; quad < kQuads; ++quad) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += column[quad].at[i] * other[quad].at[i];
  }
  return warp_reduce<kLanes>((sums[0] + sums[1]) + (sums[2] + sums[3]), Sum());
}

template <int kLanes>
__global__ void __launch_bounds__(kThreads) scan_kernel(const __grid_constant__ ScanParams params) {
  const ScanArgs& args = params.args;
  const StateHeads& heads = args.heads;
  const StateSpan span = args.batch.spans[blockIdx.x];
  if (span.count == 0) return;
  const bool delta = args.rule == StateRule::delta;
  const auto head = static_cast<int>(blockIdx.y);
  const int first_column = static_cast<int>(blockIdx.z) * Token<kLanes>::kBlockColumns;
  const int own = thread_index() / kLanes * kColumns;
  const float skip = delta ? 0 : args.skip[head];
  auto* tokens = reinterpret_cast<Token<kLanes>*>(shared_memory());

  Quad state[kColumns][kQuads] = {};
  const auto for_each_stored = [&](int table, auto visit) {
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      const int column = first_column + own + c;
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        const int key = first_key<kLanes>(quad);
        if (table < 0 || column >= heads.value_dim || key >= heads.key_dim) continue;
        const int index =
            params.tail_size + (head * heads.value_dim + column) * params.column_size + key;
        visit(state[c][quad], params.states.at(table, index));
      }
    }
  };
  for_each_stored(span.from, [](Quad& quad, const float* from) { quad = load_floats<4>(from); });

  const int kept = span.count - span.drafts;
  for (int done = 0, count = 0; done < span.count; done += count) {
    count = min(kStaged, (done < kept ? kept : span.count) - done);
    if (done > 0) __syncthreads();
    for (int t = warp_index(); t < count; t += kWarps)
      stage(params, span.first_row + done + t, head, first_column, tokens[t]);
    __syncthreads();
    // Whole warps may have no column.
    if (first_column + warp_index() * (kWarpSize / kLanes) * kColumns >= heads.value_dim) continue;
    for (int t = 0; t < count; ++t) {
      const Token<kLanes>& token = tokens[t];
      Quad key[kQuads];
      Quad query[kQuads];
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        key[quad] = load_floats<4>(token.key + first_key<kLanes>(quad));
        query[quad] = load_floats<4>(token.query + first_key<kLanes>(quad));
      }
      const float decay = token.decay;
      float held[kColumns] = {};
      if (delta) {
#pragma unroll
        for (int c = 0; c < kColumns; ++c) held[c] = dot<kLanes>(state[c], key);
      }
      float out[kColumns];
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        const float value = token.value[own + c];
        const float change = (value - held[c] * decay) * token.gain;
#pragma unroll
        for (int quad = 0; quad < kQuads; ++quad) {
#pragma unroll
          for (int i = 0; i < 4; ++i)
            state[c][quad].at[i] = state[c][quad].at[i] * decay + key[quad].at[i] * change;
        }
        out[c] = dot<kLanes>(state[c], query) + skip * value;
      }
      float* values = row_start<float>(args.qkv, span.first_row + done + t) + 2 * params.key_width +
                      head * heads.value_dim;
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        const int column = first_column + own + c;
        if (thread_index() % kLanes == c && column < heads.value_dim) values[column] = out[c];
      }
    }
    if (done + count == kept)
      for_each_stored(span.to, [](const Quad& quad, float* to) { store_floats(to, quad); });
  }
}

template <int kLanes>
void launch_scan(const ScanArgs& args, const Queue& queue) {
  const StateHeads& heads = args.heads;
  const dim3 grid(args.batch.count, heads.value_heads,
                  ceil_div(heads.value_dim, Token<kLanes>::kBlockColumns));
  const size_t shared = std::min(kStaged, args.batch.longest) * sizeof(Token<kLanes>);
  launch(scan_kernel<kLanes>, {grid, kThreads, shared}, queue.stream(),
         ScanParams{args,
                    {args.state, args.batch},
                    heads.key_width(),
                    heads.tail_size(),
                    round_up(heads.key_dim, 4)});
}

}  // namespace

void scan(const ScanArgs& args, const Queue& queue) {
  static_assert(Token<16>::kKeys == kLargestStateKey);
  if (args.heads.value_heads == 0 || args.batch.longest == 0) return;
  (args.heads.key_dim <= Token<8>::kKeys ? launch_scan<8> : launch_scan<16>)(args, queue);
}

}  // namespace lockstep::cuda
