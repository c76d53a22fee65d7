// The experts as their definition reads: a warp for each sum, with no sorting and no tensor cores.

#include "kernels/cuda/experts/activated.cuh"
#include "kernels/cuda/experts/plain.h"
#include "kernels/cuda/quantized/weight.cuh"
#include "kernels/cuda/rows.cuh"

namespace lockstep::cuda {
namespace {

struct PlainParams {
  ExpertArgs args;
  ExpertTable table;
};

template <typename T>
__device__ __forceinline__ float product(const ExpertMatrix& matrix, int output, const T* in) {
  float sum = 0;
#pragma unroll 1
  for (int input = lane_index(); input < matrix.layout.inputs; input += kWarpSize)
    sum +=
        weight_at<T>(matrix.layout, matrix.weights, output, input) * static_cast<float>(in[input]);
  return warp_reduce(sum, Sum{});
}

__device__ __forceinline__ float bias_of(const ExpertMatrix& matrix, int output) {
  return matrix.bias != nullptr ? matrix.bias[output] : 0;
}

/// A row of the grid is a choice.
template <typename T>
__global__ void __launch_bounds__(kRowThreads)
    plain_expert_columns_kernel(const __grid_constant__ PlainParams params) {
  const ExpertArgs& args = params.args;
  const ExpertChoice choice = args.choices[row_index()];
  if (choice.expert < 0) return;
  const ExpertMatrix& matrix = params.table.in[choice.expert];
  const int width = params.table.widths[choice.expert];
  const T* in = row_start<T>(args.in, row_index() / args.per_token);
  const auto projected = [&](int output) {
    return product(matrix, output, in) + bias_of(matrix, output);
  };
  for_own_items(width * kWarpSize, [&](int item) {
    const int column = item / kWarpSize;
    const int run = column / kGateRun * kGateRun;
    const int gate_output = params.table.gated ? run + column : column;
    const float gate = projected(gate_output);
    const float up =
        params.table.gated ? projected(gate_output + min(int{kGateRun}, width - run)) : 1;
    if (lane_index() != 0) return;
    row_start<T>(args.activated, row_index())[column] =
        static_cast<T>(activated(args, gate, up) * choice.weight);
  });
}

/// A row of the grid is a token.
template <typename T>
__global__ void __launch_bounds__(kRowThreads)
    plain_expert_sums_kernel(const __grid_constant__ PlainParams params) {
  const ExpertArgs& args = params.args;
  for_own_items(args.out.width * kWarpSize, [&](int item) {
    const int output = item / kWarpSize;
    float sum = 0;
#pragma unroll 1
    for (int i = 0; i < args.per_token; ++i) {
      const int index = row_index() * args.per_token + i;
      const ExpertChoice choice = args.choices[index];
      if (choice.expert < 0 || params.table.widths[choice.expert] == 0) continue;
      const ExpertMatrix& matrix = params.table.down[choice.expert];
      sum += product(matrix, output, row_start<T>(args.activated, index)) +
             bias_of(matrix, output) * choice.weight;
    }
    if (lane_index() != 0) return;
    T& out = row_start<T>(args.out, row_index())[output];
    out = static_cast<T>(args.accumulate ? sum + static_cast<float>(out) : sum);
  });
}

}  // namespace

void run_experts_plainly(const ExpertArgs& args, const ExpertTable& table, const Queue& queue) {
  if (is_empty(args.out)) return;
  with_half_type(args.in.dtype, [&]<typename T>(T) {
    if (table.widest > 0) {
      launch(plain_expert_columns_kernel<T>,
             row_shape(args.in.count * args.per_token, table.widest * kWarpSize), queue.stream(),
             PlainParams{args, table});
    }
    launch(plain_expert_sums_kernel<T>, row_shape(args.out.count, args.out.width * kWarpSize),
           queue.stream(), PlainParams{args, table});
  });
}

}  // namespace lockstep::cuda
