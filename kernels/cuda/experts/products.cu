// The experts' two grouped products. A block multiplies one tile of an expert's choices by some of
// its outputs. The grid has room for any routing, and the blocks of empty tiles leave at once.
// Where few tiles would leave the device idle, the grid's y splits the inputs.

#include "kernels/cuda/exact_sums.h"
#include "kernels/cuda/experts/activated.cuh"
#include "kernels/cuda/experts/operations.h"
#include "kernels/cuda/handover.cuh"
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
  float* parts = nullptr;  ///< If it is split: [the grid's x, its y, kFewRows, kProductOutputs].
  unsigned* arrivals = nullptr;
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

template <typename T>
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
    const float gate = shared_sum(row, column) + gate_bias;
    const float up = params.table.gated ? shared_sum(row, up_column) + up_bias : 1;
    const float weight = args.choices[args.order[tile.first + row]].weight;
    row_start<T>(args.activated, tile.first + row)[outputs.first / sides + column] =
        static_cast<T>(activated(args, gate, up) * weight);
  }
}

template <typename T>
__device__ __forceinline__ void write_results(const ExpertArgs& args, const ExpertTile& tile,
                                              Range outputs, const float* bias) {
  if (thread_index() >= outputs.count) return;
  const int output = outputs.first + thread_index();
#pragma unroll 1
  for (int row = 0; row < tile.count; ++row) {
    const int choice = args.order[tile.first + row];
    float sum = shared_sum(row, thread_index());
    if (bias != nullptr) sum += bias[output] * args.choices[choice].weight;
    row_start<T>(args.results, choice)[output] = static_cast<T>(sum);
  }
}

/// Leaves this split's sums in shared memory.
template <typename T, typename Format, int kRows>
__device__ __forceinline__ void add_split(const ProductParams& params, const SortedTile& tile) {
  const int stages = ceil_div(params.layout.blocks, int{kStageGroups});
  const int share = ceil_div(stages, static_cast<int>(gridDim.y));
  const int first = static_cast<int>(blockIdx.y) * share;
  BlockProduct<T, Format, kRows, SortedTile> product(params, tile);
  product.add_stages(first, min(first + share, stages));
  product.share_sums();
}

/// Whether this block is the last of its splits. If so, its sums become those of all, in order.
__device__ __forceinline__ bool join_splits(const GroupedParams& params, int rows) {
  const auto splits = static_cast<int>(gridDim.y);
  const auto part = [&](int split, int row) -> float& {
    const int at = (row_index() * splits + split) * kFewRows + row;
    return params.parts[at * kProductOutputs + thread_index()];
  };
#pragma unroll 1
  for (int row = 0; row < rows; ++row)
    part(static_cast<int>(blockIdx.y), row) = shared_sum(row, thread_index());
  if (!arrives_last(params.arrivals + row_index(), splits)) return false;
#pragma unroll 1
  for (int row = 0; row < rows; ++row) {
    float sum = 0;
#pragma unroll 4
    for (int split = 0; split < splits; ++split) sum += part(split, row);
    shared_sum(row, thread_index()) = sum;
  }
  __syncthreads();
  return true;
}

template <typename T, int kRows>
__global__ void __launch_bounds__(kProductThreads, resident_products(kRows))
    expert_product_kernel(const __grid_constant__ GroupedParams params) {
  const ExpertArgs& args = params.args;
  const ExpertTile tile = args.tiles[row_index() / params.output_blocks];
  const int block = row_index() % params.output_blocks;
  if (tile.count == 0) return;
  const ExpertMatrix matrix = (params.down ? params.table.down : params.table.in)[tile.expert];
  const int first = block * kProductOutputs;
  const Range outputs{first, min(int{kProductOutputs}, matrix.layout.outputs - first)};
  if (outputs.count <= 0) return;

  ProductParams own{{}, matrix.layout, matrix.weights, params.wide};
  own.layout.fp8_rows = 0;  // It always is, and so that code is left out.
  own.args.in = params.down ? args.activated : args.in;
  own.args.in.count = tile.first + tile.count;
  const SortedTile rows{tile.first, block, params.down ? nullptr : args.order, args.per_token};
  if (const int bits = bits_of(matrix.layout); bits == 4) {
    add_split<T, quantized::Codes<4>, kRows>(own, rows);
  } else if (bits == 8) {
    add_split<T, quantized::Codes<8>, kRows>(own, rows);
  } else {
    add_split<T, PlainWeights, kRows>(own, rows);
  }
  if (kRows == kFewRows && params.parts != nullptr && !join_splits(params, tile.count)) return;
  if (params.down) return write_results<T>(args, tile, outputs, matrix.bias);
  write_activated<T>(params, tile, outputs, matrix.bias);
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

template <typename T, int kRows>
void multiply(const ExpertArgs& args, const ExpertTable& table, const Queue& queue) {
  const int choices = args.in.count * args.per_token;
  const bool exact = args.out.dtype == DType::float64;
  const int tile_rows = exact ? std::min(kRows, kMostExactRows) : kRows;
  const int tiles = std::min(choices, choices / tile_rows + table.count);
  sort_choices(args, table, tile_rows, tiles, queue);
  const int shared_bytes = shared_bytes_for<T, kRows>(table.most_bits);
  for (const bool down : {false, true}) {
    if (down && exact) return add_experts_exactly(args, table, tile_rows, tiles, queue);
    const int outputs = down ? args.out.width : (table.gated ? 2 : 1) * table.widest;
    const int output_blocks = ceil_div(outputs, kProductOutputs);
    const int blocks = tiles * output_blocks;
    const int stages =
        ceil_div(down ? table.widest : args.in.width, kStageGroups * quantized::kGroup);
    const int splits =
        kRows == kFewRows && !exact ? count_splits(queue, shared_bytes, blocks, stages) : 1;
    const size_t joined = splits > 1 ? blocks : 0;
    const Buffer parts = queue.scratch(joined * splits * kRows * kProductOutputs * sizeof(float));
    const Buffer arrivals = queue.counters(joined);
    launch(
        expert_product_kernel<T, kRows>,
        LaunchShape{dim3(blocks, splits), kProductThreads, static_cast<size_t>(shared_bytes)},
        queue.stream(),
        GroupedParams{args, table, down, table.wide && are_wide({down ? args.activated : args.in}),
                      output_blocks, reinterpret_cast<float*>(parts.get()),
                      reinterpret_cast<unsigned*>(arrivals.get())});
  }
}

}  // namespace

void run_experts(const ExpertArgs& args, const ExpertTable& table, const Queue& queue) {
  if (is_empty(args.out)) return;
  const bool exact = args.out.dtype == DType::float64;
  if (exact && !args.accumulate) clear_sums(args.out, queue);
  if (table.widest > 0) {
    with_half_type(args.in.dtype, [&]<typename T>(T) {
      const bool few = args.in.count * args.per_token <= kFewRows * table.count;
      (few ? multiply<T, kFewRows> : multiply<T, kManyRows>)(args, table, queue);
    });
  }
  if (exact) return;
  const Rows& out = args.out;
  with_vector_type(out.dtype, are_wide({out, args.results}), [&]<typename T>(T, auto width) {
    launch(join_experts_kernel<T, width()>, row_shape(out.count, out.width / width()),
           queue.stream(), GroupedParams{args, table});
  });
}

}  // namespace lockstep::cuda
