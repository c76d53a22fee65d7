#include "kernels/cuda/exact_sums.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "kernels/cuda/grid.cuh"
#include "kernels/cuda/handover.cuh"
#include "kernels/cuda/matrix.h"
#include "kernels/cuda/quantized/product.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kFewRows = ExpertTile::kLeastRows;
/// The unit of a product that ranks do not share, in groups of inputs.
constexpr int kOwnUnitBlocks = 8;

struct ExactParams {
  ProductParams product;
  int unit_blocks = 0;
  int split_stages = 0;  ///< They hold whole units.
  int output_blocks = 0;
  /// If the grid's y splits a matmul: [its x, its y, a thread's sums, threads].
  double* parts = nullptr;
  unsigned* arrivals = nullptr;
  // For experts, whose blocks add to the output as they finish.
  const ExpertMatrix* experts = nullptr;
  ExpertArgs routed;
};

struct RowRun {
  __device__ int first_row(int /*rows*/) const { return first; }
  __device__ int output_block() const { return block; }
  __device__ static int source_of(int row) { return row; }

  int first = 0;
  int block = 0;
};

/// A thread's share of a block's sums: four neighbouring outputs of every fourth row.
template <int kRows>
class ExactSums {
 public:
  __device__ ExactSums(const ProductParams& params, RowRun run) : params_(params), run_(run) {}

  template <typename T, typename Format>
  __device__ __forceinline__ void add_split(int unit_blocks, int split_stages) {
    const int first = static_cast<int>(blockIdx.y) * split_stages;
    const int end = min(first + split_stages, ceil_div(params_.layout.blocks, int{kStageGroups}));
    BlockProduct<T, Format, kRows, RowRun> product(params_, run_);
    const auto end_unit = [&] {
      product.take_sums([&](int i, float sum) { sums_[i] += on_grid(sum); });
    };
    int left = unit_blocks;
    product.add_stages(first, end, [&] {
      if (--left > 0) return;
      left = unit_blocks;
      end_unit();
    });
    end_unit();
  }

  /// Calls `visit(row, output, sum, i)` for those that exist, where i counts the thread's own.
  template <typename Visitor>
  __device__ __forceinline__ void for_each(Visitor visit) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = run_.first + lane_row(i / 4);
      const int output = run_.block * kProductOutputs + thread_index() / 4 * 4 + i % 4;
      if (row < params_.args.in.count && output < params_.layout.outputs) {
        visit(row, output, sums_[i], i);
      }
    }
  }

  /// Whether this block is the last of its splits. If so, its sums become those of all.
  __device__ __forceinline__ bool join(double* parts, unsigned* arrivals) {
    constexpr int kPart = kRows * kProductThreads;
    const auto splits = static_cast<int>(gridDim.y);
    parts += row_index() * splits * kPart + thread_index();
    for_each([&](int, int, double& sum, int i) {
      parts[blockIdx.y * kPart + i * kProductThreads] = sum;
      sum = 0;
    });
    if (!arrives_last(arrivals + row_index(), splits)) return false;
#pragma unroll(kRows == kFewRows ? 2 : 1)
    for (int split = 0; split < splits; ++split) {
      for_each(
          [&](int, int, double& sum, int i) { sum += parts[split * kPart + i * kProductThreads]; });
    }
    return true;
  }

  /// Like `for_each`, in a loop that is not unrolled. The sums go by way of shared memory, where
  /// the copies were.
  template <typename Visitor>
  __device__ __forceinline__ void write(Visitor visit) {
    auto* table = reinterpret_cast<double*>(shared_memory());
    const int first_output = run_.block * kProductOutputs;
    __syncthreads();
    for_each([&](int row, int output, double sum, int) {
      table[(row - run_.first) * kTablePitch + output - first_output] = sum;
    });
    __syncthreads();
    if (first_output + thread_index() >= params_.layout.outputs) return;
#pragma unroll 1
    for (int row = 0; row < min(int{kRows}, params_.args.in.count - run_.first); ++row) {
      visit(run_.first + row, first_output + thread_index(),
            table[row * kTablePitch + thread_index()]);
    }
  }

  static constexpr int kTablePitch = kProductOutputs + 1;
  static constexpr size_t kTableBytes = kRows * kTablePitch * sizeof(double);

 private:
  const ProductParams& params_;
  RowRun run_;
  double sums_[kRows] = {};
};

template <typename T>
__device__ __forceinline__ void write_sum(const MatmulArgs& args, int row, int output, double sum) {
  if (args.unit > 0) {
    double& out = row_start<double>(args.out, row)[output];
    out = args.accumulate ? out + sum : sum;
    return;
  }
  const float value = static_cast<float>(sum) + (args.bias != nullptr ? args.bias[output] : 0);
  if (args.out.dtype != DType::float32) {
    row_start<T>(args.out, row)[output] = static_cast<T>(value);
  } else {
    row_start<float>(args.out, row)[output] =
        args.softcap > 0 ? args.softcap * tanhf(__fdividef(value, args.softcap)) : value;
  }
}

__device__ __forceinline__ void add_choice(const ExpertArgs& args, const float* bias, int row,
                                           int output, double sum) {
  const int choice = args.order[row];
  if (bias != nullptr && blockIdx.y == 0) {
    sum += on_grid(__fmul_rn(bias[output], args.choices[choice].weight));
  }
  atomicAdd(row_start<double>(args.out, choice / args.per_token) + output, sum);
}

template <typename T, int kRows>
__global__ void __launch_bounds__(kProductThreads)
    exact_product_kernel(const __grid_constant__ ExactParams params) {
  ProductParams own = params.product;
  int unit_blocks = params.unit_blocks;
  const float* expert_bias = nullptr;
  RowRun run;
  if (params.experts == nullptr) {
    // Neighbours in the grid share their weights.
    const int tiles = static_cast<int>(gridDim.x) / params.output_blocks;
    run = {row_index() % tiles * kRows, row_index() / tiles};
  } else {
    const ExpertTile tile = params.routed.tiles[row_index() / params.output_blocks];
    if (tile.count == 0) return;
    const ExpertMatrix& matrix = params.experts[tile.expert];
    own.layout = matrix.layout;
    own.weights = matrix.weights;
    own.args.in.count = tile.first + tile.count;
    if (bits_of(own.layout) < 16) unit_blocks = own.layout.unit_blocks;
    expert_bias = matrix.bias;
    run = {tile.first, row_index() % params.output_blocks};
  }

  ExactSums<kRows> sums(own, run);
  if (const int bits = bits_of(own.layout); bits == 4) {
    sums.template add_split<T, quantized::Codes<4>>(unit_blocks, params.split_stages);
  } else if (bits == 8) {
    sums.template add_split<T, quantized::Codes<8>>(unit_blocks, params.split_stages);
  } else {
    sums.template add_split<T, PlainWeights>(unit_blocks, params.split_stages);
  }
  if (params.parts != nullptr && !sums.join(params.parts, params.arrivals)) return;
  sums.write([&](int row, int output, double sum) {
    if (params.experts != nullptr) return add_choice(params.routed, expert_bias, row, output, sum);
    write_sum<T>(params.product.args, row, output, sum);
  });
}

template <typename T, int kRows>
void multiply(ExactParams params, int tiles, int bits, const Queue& queue) {
  const size_t shared_bytes =
      std::max<size_t>(shared_bytes_for<T, kRows>(bits), ExactSums<kRows>::kTableBytes);
  const int blocks = tiles * params.output_blocks;
  int splits = 1;
  params.split_stages = std::numeric_limits<int>::max();
  // Experts' units differ with their forms, so those are not split.
  if (params.experts == nullptr) {
    const int stages = std::max(ceil_div(params.product.layout.blocks, kStageGroups), 1);
    const int wanted = count_splits(queue, static_cast<int>(shared_bytes), blocks, stages);
    params.split_stages = round_up(ceil_div(stages, wanted),
                                   std::lcm(params.unit_blocks, kStageGroups) / kStageGroups);
    splits = ceil_div(stages, params.split_stages);
  }
  const size_t joined = splits > 1 ? blocks : 0;
  const Buffer parts = queue.scratch(joined * splits * kRows * kProductThreads * sizeof(double));
  const Buffer arrivals = queue.counters(joined);
  params.parts = reinterpret_cast<double*>(parts.get());
  params.arrivals = reinterpret_cast<unsigned*>(arrivals.get());
  launch(exact_product_kernel<T, kRows>,
         LaunchShape{dim3(blocks, splits), kProductThreads, shared_bytes}, queue.stream(), params);
}

void multiply_tiles(const ExactParams& params, int tile_rows, int tiles, int bits,
                    const Queue& queue) {
  with_half_type(params.product.args.in.dtype, [&]<typename T>(T) {
    if (tile_rows == kFewRows) return multiply<T, kFewRows>(params, tiles, bits, queue);
    multiply<T, kMostExactRows>(params, tiles, bits, queue);
  });
}

ProductParams plain_params(const MatmulArgs& args) {
  const auto& matrix = static_cast<const DeviceMatrix&>(*args.weight);
  const quantized::Layout layout(
      {.outputs = matrix.outputs, .inputs = matrix.inputs, .unit = args.unit});
  return {args, layout, matrix.data.get(), are_wide({args.in}) && has_wide_spans(layout)};
}

struct WidenParams {
  Rows from;  ///< Null data is zeros.
  Rows to;
  bool accumulate = false;
};

template <typename T>
__global__ void __launch_bounds__(kRowThreads)
    widen_sums_kernel(const __grid_constant__ WidenParams params) {
  for_own_items(params.to.width, [&](int i) {
    double& to = row_start<double>(params.to, row_index())[i];
    const double term = params.from.data == nullptr
                            ? 0
                            : static_cast<float>(row_start<T>(params.from, row_index())[i]);
    to = params.accumulate ? to + term : term;
  });
}

void widen(const WidenParams& params, const Queue& queue) {
  with_half_type(params.from.dtype, [&]<typename T>(T) {
    launch(widen_sums_kernel<T>, row_shape(params.to.count, params.to.width), queue.stream(),
           params);
  });
}

}  // namespace

void matmul_exactly(const MatmulArgs& args, const Queue& queue) {
  if (is_empty(args.out)) return;
  const ProductParams product =
      quantized::weights_of(args.weight) ? product_params(args) : plain_params(args);
  const int tile_rows = args.out.count <= 2 * kFewRows ? kFewRows : kMostExactRows;
  multiply_tiles({.product = product,
                  .unit_blocks = args.unit > 0 ? product.layout.unit_blocks : kOwnUnitBlocks,
                  .output_blocks = ceil_div(args.out.width, kProductOutputs)},
                 tile_rows, ceil_div(args.out.count, tile_rows), bits_of(product.layout), queue);
}

void add_experts_exactly(const ExpertArgs& args, const ExpertTable& table, int tile_rows, int tiles,
                         const Queue& queue) {
  multiply_tiles({.product = {{.in = args.activated},
                              quantized::Layout({}),
                              nullptr,
                              table.wide && are_wide({args.activated})},
                  .unit_blocks = ceil_div(table.unit, quantized::kGroup),
                  .output_blocks = ceil_div(args.out.width, kProductOutputs),
                  .experts = table.down,
                  .routed = args},
                 tile_rows, tiles, table.most_bits, queue);
}

void embed_exactly(LookUp look_up, const EmbedArgs& args, DType type, const Queue& queue) {
  const Rows& out = args.out;
  if (is_empty(out)) return;
  const size_t row_bytes = out.width * size_of(type);
  const auto most =
      static_cast<int>(std::clamp<size_t>(queue.scratch_bytes() / row_bytes, 1, out.count));
  const Buffer scratch = queue.scratch(most * row_bytes);
  for (int first = 0; first < out.count; first += most) {
    EmbedArgs part = args;
    part.tokens += first;
    part.out = {scratch.get(), type, std::min(most, out.count - first), out.width, out.width};
    part.accumulate = false;
    look_up(part, queue);
    const Rows to{static_cast<double*>(out.data) + first * out.stride, out.dtype, part.out.count,
                  out.width, out.stride};
    widen({part.out, to, args.accumulate}, queue);
  }
}

void clear_sums(const Rows& sums, const Queue& queue) {
  if (!is_empty(sums)) widen({.from = {.dtype = DType::bfloat16}, .to = sums}, queue);
}

}  // namespace lockstep::cuda
