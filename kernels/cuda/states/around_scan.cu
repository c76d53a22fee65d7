// The convolution before a scan, and the gate and the norm after it.

#include "kernels/cuda/rows.cuh"
#include "kernels/cuda/states/operations.h"
#include "kernels/cuda/states/stored_state.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kTail = kTaps - 1;
/// A long span is convolved in slices of at least so many tokens, side by side.
constexpr int kLeastSlice = 32;
constexpr int kMostSlices = 16;
constexpr int kRowWarps = kRowThreads / kWarpSize;

__device__ __forceinline__ float silu(float x) { return __fdividef(x, 1 + __expf(-x)); }

struct ConvolveParams {
  ConvolveArgs args;
  StoredStates states;
  int slice = 0;
};

// A thread has one channel. Only the first slice touches the stored tail.
template <typename T>
__global__ void __launch_bounds__(kRowThreads)
    convolve_kernel(const __grid_constant__ ConvolveParams params) {
  const ConvolveArgs& args = params.args;
  const StateSpan span = args.batch.spans[blockIdx.x];
  const int channels = args.in.width;
  const int channel = static_cast<int>(blockIdx.y) * kRowThreads + thread_index();
  const int first = static_cast<int>(blockIdx.z) * params.slice;
  if (first >= span.count || channel >= channels) return;
  const auto input = [&](int token) {
    if (token >= 0)
      return static_cast<float>(row_start<T>(args.in, span.first_row + token)[channel]);
    return span.from < 0 ? 0.0F
                         : *params.states.at(span.from, (kTail + token) * channels + channel);
  };
  float weights[kTaps];
  float window[kTaps];
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) weights[tap] = args.weights[tap * channels + channel];
#pragma unroll
  for (int tap = 0; tap < kTail; ++tap) window[tap + 1] = input(first - kTail + tap);
  if (first == 0 && span.to >= 0) {
    // In this order, no row is read after it has been replaced.
#pragma unroll
    for (int row = 0; row < kTail; ++row) {
      const float value = input(span.count - span.drafts - kTail + row);
      *params.states.at(span.to, row * channels + channel) = value;
    }
  }
  const float bias = args.bias != nullptr ? args.bias[channel] : 0;
  const int end = min(first + params.slice, span.count);
#pragma unroll 4
  for (int row = span.first_row + first; row < span.first_row + end; ++row) {
#pragma unroll
    for (int tap = 0; tap < kTail; ++tap) window[tap] = window[tap + 1];
    window[kTail] = static_cast<float>(row_start<T>(args.in, row)[channel]);
    float sum = bias;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) sum += weights[tap] * window[tap];
    row_start<float>(args.out, row)[channel] = silu(sum);
  }
}

/// A warp for each head of each row.
LaunchShape head_shape(int rows, int heads) {
  return {.grid = dim3(rows, ceil_div(heads, kRowWarps)), .threads = kRowThreads};
}

__device__ __forceinline__ int head_index() {
  return static_cast<int>(blockIdx.y) * kRowWarps + warp_index();
}

template <typename T>
__global__ void __launch_bounds__(kRowThreads)
    gate_heads_kernel(const __grid_constant__ GateHeadsArgs args) {
  if (head_index() >= args.squares.width) return;
  const int head = head_index() - args.heads.first_head;
  const int size = args.heads.value_dim;
  float sum = 0;
  if (head >= 0 && head < args.heads.value_heads) {
    float* values = row_start<float>(args.values, row_index()) + head * size;
    const T* gate = row_start<T>(args.gate, row_index()) + head * size;
    for (int i = lane_index(); i < size; i += kWarpSize) {
      const float before = values[i];
      const float after = before * silu(static_cast<float>(gate[i]));
      values[i] = after;
      sum += args.squares_before ? before * before : after * after;
    }
    sum = warp_reduce(sum, Sum());
  }
  if (lane_index() != 0) return;
  if (args.squares.dtype == DType::float64) {
    row_start<double>(args.squares, row_index())[head_index()] = sum;
  } else {
    row_start<float>(args.squares, row_index())[head_index()] = sum;
  }
}

template <typename T>
__global__ void __launch_bounds__(kRowThreads)
    norm_heads_kernel(const __grid_constant__ NormHeadsArgs args) {
  const int head = head_index();
  if (head >= args.heads.value_heads) return;
  const int size = args.heads.value_dim;
  const int first = (args.heads.first_head + head) / args.heads_per_norm * args.heads_per_norm;
  float sum = 0;
  for (int other = first; other < first + args.heads_per_norm; ++other) {
    sum += args.squares.dtype == DType::float64
               ? static_cast<float>(row_start<double>(args.squares, row_index())[other])
               : row_start<float>(args.squares, row_index())[other];
  }
  const float scale = rsqrtf(sum / static_cast<float>(args.heads_per_norm * size) + args.epsilon);
  for (int i = head * size + lane_index(); i < (head + 1) * size; i += kWarpSize) {
    row_start<T>(args.out, row_index())[i] =
        static_cast<T>(row_start<float>(args.values, row_index())[i] * scale * args.weight[i]);
  }
}

}  // namespace

void convolve(const ConvolveArgs& args, const Queue& queue) {
  if (is_empty(args.in) || args.batch.longest == 0) return;
  const int slice = std::max(kLeastSlice, ceil_div(args.batch.longest, kMostSlices));
  const dim3 grid(args.batch.count, ceil_div(args.in.width, kRowThreads),
                  ceil_div(args.batch.longest, slice));
  with_half_type(args.in.dtype, [&]<typename T>(T) {
    launch(convolve_kernel<T>, {.grid = grid, .threads = kRowThreads}, queue.stream(),
           ConvolveParams{args, {args.state, args.batch}, slice});
  });
}

void gate_heads(const GateHeadsArgs& args, const Queue& queue) {
  if (is_empty(args.squares)) return;
  with_half_type(args.gate.dtype, [&]<typename T>(T) {
    launch(gate_heads_kernel<T>, head_shape(args.squares.count, args.squares.width), queue.stream(),
           args);
  });
}

void norm_heads(const NormHeadsArgs& args, const Queue& queue) {
  if (is_empty(args.out)) return;
  with_half_type(args.out.dtype, [&]<typename T>(T) {
    launch(norm_heads_kernel<T>, head_shape(args.out.count, args.heads.value_heads), queue.stream(),
           args);
  });
}

}  // namespace lockstep::cuda
