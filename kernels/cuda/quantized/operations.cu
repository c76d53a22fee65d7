#include "kernels/cuda/handover.cuh"
#include "kernels/cuda/quantized/operations.h"
#include "kernels/cuda/quantized/product.cuh"

namespace lockstep::cuda {
namespace {

/// A block's rows of activations: enough to hide the unpacking, or few for small batches.
constexpr int kManyRows = 64;
constexpr int kFewRows = 16;
/// A tile's last block joins its rows one after another, so more are quicker with their own launch.
constexpr int kMostRowsJoinedInPlace = 4;

struct LookUpParams {
  EmbedArgs args;
  quantized::Layout layout;
  const std::byte* weights = nullptr;
};

template <typename T>
__global__ void __launch_bounds__(kRowThreads)
    look_up_kernel(const __grid_constant__ LookUpParams params) {
  const EmbedArgs& args = params.args;
  const quantized::Layout& layout = params.layout;
  int token = args.tokens[row_index()];
  if (token < 0) token = args.previous_tokens[-1 - token];
  const int row = token - args.first_token;
  const bool held = row >= 0 && row < layout.outputs;
  if (!held && args.accumulate) return;
  for_own_items(layout.inputs, [&](int input) {
    const float value = held ? weight_at<T>(layout, params.weights, row, input) : 0;
    T& out = row_start<T>(args.out, row_index())[input];
    out = static_cast<T>(value * args.scale + (args.accumulate ? static_cast<float>(out) : 0));
  });
}

template <typename T>
__device__ __forceinline__ void write_sum(const MatmulArgs& args, int row, int output, float sum) {
  if (args.bias != nullptr) sum += args.bias[output];
  if (args.out.dtype == DType::float32) {
    row_start<float>(args.out, row)[output] =
        args.softcap > 0 ? args.softcap * tanhf(__fdividef(sum, args.softcap)) : sum;
    return;
  }
  T& out = row_start<T>(args.out, row)[output];
  out = static_cast<T>(args.accumulate ? sum + static_cast<float>(out) : sum);
}

__device__ __forceinline__ float& part_of(const ProductParams& params, int split, int row,
                                          int output) {
  const Rows& out = params.args.out;
  return params.parts[(split * out.count + row) * out.width + output];
}

template <typename T>
__device__ __forceinline__ void join(const ProductParams& params, int splits, int row, int output) {
  float sum = 0;
#pragma unroll 8
  for (int split = 0; split < splits; ++split) sum += part_of(params, split, row, output);
  write_sum<T>(params.args, row, output, sum);
}

template <typename T, typename Format, int kRows>
__global__ void __launch_bounds__(kProductThreads, resident_products(kRows))
    quantized_matmul_kernel(const __grid_constant__ ProductParams params) {
  const auto split = static_cast<int>(blockIdx.z);
  const int first = split * params.split_stages;
  BlockProduct<T, Format, kRows> product(params);
  product.add_stages(
      first, min(first + params.split_stages, ceil_div(params.layout.blocks, int{kStageGroups})));
  product.for_each_sum([&](int row, int output, float sum) {
    if (params.parts == nullptr) return write_sum<T>(params.args, row, output, sum);
    part_of(params, split, row, output) = sum;
  });
  if (kRows != kFewRows || params.arrivals == nullptr) return;
  const auto splits = static_cast<int>(gridDim.z);
  const int output = static_cast<int>(blockIdx.y) * kProductOutputs + thread_index();
  if (!arrives_last(params.arrivals + blockIdx.y, splits)) return;
  if (output >= params.args.out.width) return;
#pragma unroll 1
  for (int row = 0; row < params.args.out.count; ++row) join<T>(params, splits, row, output);
}

struct JoinParams {
  ProductParams product;
  int splits = 0;
};

template <typename T>
__global__ void __launch_bounds__(kRowThreads)
    join_splits_kernel(const __grid_constant__ JoinParams params) {
  for_own_items(params.product.args.out.width,
                [&](int output) { join<T>(params.product, params.splits, row_index(), output); });
}

template <typename T, typename Format, int kRows>
void multiply(ProductParams params, const Queue& queue) {
  constexpr int kSharedBytes = BlockProduct<T, Format, kRows>::kSharedBytes;
  const Rows& out = params.args.out;
  dim3 grid(ceil_div(out.count, kRows), ceil_div(out.width, kProductOutputs));
  const int stages = std::max(ceil_div(params.layout.blocks, kStageGroups), 1);
  const int splits = count_splits(queue, kSharedBytes, int64_t{grid.x} * grid.y, stages);
  params.split_stages = ceil_div(stages, splits);
  const Buffer parts =
      queue.scratch(splits > 1 ? sizeof(float) * splits * out.count * out.width : 0);
  params.parts = reinterpret_cast<float*>(parts.get());
  const bool joins_in_place = splits > 1 && out.count <= kMostRowsJoinedInPlace;
  const Buffer arrivals = queue.counters(joins_in_place ? grid.y : 0);
  params.arrivals = reinterpret_cast<unsigned*>(arrivals.get());
  grid.z = splits;
  launch(quantized_matmul_kernel<T, Format, kRows>, {grid, kProductThreads, kSharedBytes},
         queue.stream(), params);
  if (splits == 1 || joins_in_place) return;
  launch(join_splits_kernel<T>, row_shape(out.count, out.width), queue.stream(),
         JoinParams{params, splits});
}

}  // namespace

void embed_quantized(const EmbedArgs& args, const Queue& queue) {
  if (args.out.count == 0 || args.out.width == 0) return;
  const auto& table = static_cast<const quantized::Weights&>(*args.table);
  with_half_type(args.out.dtype, [&]<typename T>(T) {
    launch(look_up_kernel<T>, row_shape(args.out.count, args.out.width), queue.stream(),
           LookUpParams{args, table.layout, table.data.get()});
  });
}

void matmul_quantized(const MatmulArgs& args, const Queue& queue) {
  if (args.out.count == 0 || args.out.width == 0) return;
  const ProductParams params = product_params(args);
  with_half_type(args.in.dtype, [&]<typename T>(T) {
    with_code_width(params.layout.form.codes, [&]<typename Format>(Format) {
      if (args.out.count <= kFewRows) return multiply<T, Format, kFewRows>(params, queue);
      multiply<T, Format, kManyRows>(params, queue);
    });
  });
}

}  // namespace lockstep::cuda
