// The experts' two grouped products. A block multiplies one tile of an expert's choices by some of
// its outputs. The grid has room for any routing, and the blocks of empty tiles leave at once.

#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/experts/operations.h"
#include "kernels/cuda/quantized/product.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kManyRows = 64;
constexpr int kFewRows = ExpertTile::kLeastRows;
static_assert(kProductOutputs == 2 * kGateRun, "a block has a gate and its up projection");

struct GroupedParams {
  ExpertArgs args;
  ExpertTable table;
  bool down = false;
  bool wide = false;
  int output_blocks = 0;  ///< For each tile. They are neighbours in the grid, and share its inputs.
};

/// The product's rows are the sorted choices.
struct SortedTile {
  __device__ int first_row(int /*rows*/) const { return first; }
  __device__ int output_block() const { return block; }
  __device__ int source_of(int row) const {
    return order != nullptr ? order[row] / per_token : row;
  }

  int first = 0;
  int block = 0;
  const int32_t* order = nullptr;
  int per_token = 0;
};

__device__ __forceinline__ float activated(const ExpertArgs& args, float gate, float up) {
  const float limit = args.swiglu_limit;
  if (limit == 0) return apply(args.activation, gate) * up;
  gate = gate > limit ? limit : gate;
  up = fabsf(up) > limit ? copysignf(limit, up) : up;
  return (up + 1) * times_sigmoid(gate, args.swiglu_alpha * gate);
}

template <typename T, typename Product>
__device__ __forceinline__ void write_activated(const GroupedParams& params, const ExpertTile& tile,
                                                Range outputs, const float* bias) {
  const ExpertArgs& args = params.args;
  const int sides = params.table.gated ? 2 : 1;
  const int run = outputs.count / sides;
  const int column = thread_index() % (kProductOutputs / sides);
  if (column >= run) return;
  const int up_column = column + (sides - 1) * run;
  const float gate_bias = bias != nullptr ? bias[outputs.first + column] : 0;
  const float up_bias = bias != nullptr ? bias[outputs.first + up_column] : 0;
#pragma unroll 1
  for (int row = thread_index() / (kProductOutputs / sides); row < tile.count; row += sides) {
    const float gate = Product::sum_at(row, column) + gate_bias;
    const float up = params.table.gated ? Product::sum_at(row, up_column) + up_bias : 1;
    const float weight = args.choices[args.order[tile.first + row]].weight;
    row_start<T>(args.activated, tile.first + row)[outputs.first / sides + column] =
        static_cast<T>(activated(args, gate, up) * weight);
  }
}

template <typename T, typename Product>
__device__ __forceinline__ void write_results(const ExpertArgs& args, const ExpertTile& tile,
                                              Range outputs, const float* bias) {
  if (thread_index() >= outputs.count) return;
  const int output = outputs.first + thread_index();
#pragma unroll 1
  for (int row = 0; row < tile.count; ++row) {
    const int choice = args.order[tile.first + row];
    float sum = Product::sum_at(row, thread_index());
    if (bias != nullptr) sum += bias[output] * args.choices[choice].weight;
    row_start<T>(args.results, choice)[output] = static_cast<T>(sum);
  }
}

template <typename T, typename Format, int kRows>
__global__ void __launch_bounds__(kProductThreads)
    expert_product_kernel(const __grid_constant__ GroupedParams params) {
  using Product = BlockProduct<T, Format, kRows, SortedTile>;
  const ExpertArgs& args = params.args;
  const ExpertTile tile = args.tiles[row_index() / params.output_blocks];
  const int block = row_index() % params.output_blocks;
  if (tile.count == 0) return;
  const ExpertMatrix matrix = (params.down ? params.table.down : params.table.in)[tile.expert];
  const int first = block * kProductOutputs;
  const Range outputs{first, min(int{kProductOutputs}, matrix.layout.outputs - first)};
  if (outputs.count <= 0) return;

  ProductParams own{{}, matrix.layout, matrix.weights, params.wide};
  own.args.in = params.down ? args.activated : args.in;
  own.args.in.count = tile.first + tile.count;
  Product product(own, {tile.first, block, params.down ? nullptr : args.order, args.per_token});
  product.add_stages(0, ceil_div(matrix.layout.blocks, int{kStageGroups}));
  product.share_sums();
  if (params.down) return write_results<T, Product>(args, tile, outputs, matrix.bias);
  write_activated<T, Product>(params, tile, outputs, matrix.bias);
}

/// Adds up each token's results in the order of its choices, so the sum is the same in every run.
template <typename T, int kWidth>
__global__ void __launch_bounds__(kRowThreads)
    join_experts_kernel(const __grid_constant__ GroupedParams params) {
  const ExpertArgs& args = params.args;
  for_own_items(args.out.width / kWidth, [&](int item) {
    T* out = row_start<T>(args.out, row_index()) + item * kWidth;
    Vector<float, kWidth> sum = {};
    if (args.accumulate) add_to(sum, out);
    for (int i = 0; i < args.per_token; ++i) {
      const int choice = row_index() * args.per_token + i;
      const int expert = args.choices[choice].expert;
      if (expert >= 0 && params.table.widths[expert] > 0)
        add_to(sum, row_start<T>(args.results, choice) + item * kWidth);
    }
    store_floats(out, sum);
  });
}

template <typename T, typename Format, int kRows>
void multiply(const ExpertArgs& args, const ExpertTable& table, const Queue& queue) {
  const int choices = args.in.count * args.per_token;
  const int tiles = std::min(choices, choices / kRows + table.count);
  sort_choices(args, table, kRows, tiles, queue);
  for (const bool down : {false, true}) {
    const int outputs = down ? args.out.width : (table.gated ? 2 : 1) * table.widest;
    const GroupedParams params{args, table, down,
                               table.wide && are_wide({down ? args.activated : args.in}),
                               ceil_div(outputs, kProductOutputs)};
    launch(expert_product_kernel<T, Format, kRows>,
           {dim3(tiles * params.output_blocks), kProductThreads,
            BlockProduct<T, Format, kRows>::kSharedBytes},
           queue.stream(), params);
  }
}

}  // namespace

void run_experts(const ExpertArgs& args, const ExpertTable& table, const Queue& queue) {
  if (is_empty(args.out)) return;
  const auto multiply_in = [&]<typename Format>(Format) {
    with_half_type(args.in.dtype, [&]<typename T>(T) {
      const bool few = args.in.count * args.per_token <= kFewRows * table.count;
      (few ? multiply<T, Format, kFewRows> : multiply<T, Format, kManyRows>)(args, table, queue);
    });
  };
  if (table.widest > 0) {
    table.quantization == Quantization::none
        ? multiply_in(PlainWeights())
        : quantized::with_format(table.quantization, multiply_in);
  }
  const Rows& out = args.out;
  with_vector_type(out.dtype, are_wide({out, args.results}), [&]<typename T>(T, auto width) {
    launch(join_experts_kernel<T, width()>, row_shape(out.count, out.width / width()),
           queue.stream(), GroupedParams{args, table});
  });
}

}  // namespace lockstep::cuda
