// The small kernels between a layer's matrix products.

#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/matrix.h"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/rows.cuh"

namespace lockstep::cuda {
namespace {

struct EmbedParams {
  EmbedArgs args;
  Rows table;
};

template <typename T, int kWidth>
__global__ void __launch_bounds__(kRowThreads)
    embed_kernel(const __grid_constant__ EmbedParams params) {
  const EmbedArgs& args = params.args;
  int token = args.tokens[row_index()];
  if (token < 0) token = args.previous_tokens[-1 - token];
  const int row = token - args.first_token;
  const bool held = row >= 0 && row < params.table.count;
  if (!held && args.accumulate) return;
  for_own_items(args.out.width / kWidth, [&](int item) {
    T* out = row_start<T>(args.out, row_index()) + item * kWidth;
    Vector<float, kWidth> values = {};
    if (held) values = load_floats<kWidth>(row_start<T>(params.table, row) + item * kWidth);
#pragma unroll
    for (float& value : values.at) value *= args.scale;
    if (args.accumulate) add_to(values, out);
    store_floats(out, values);
  });
}

template <typename T, int kWidth>
__global__ void __launch_bounds__(kRowThreads)
    activate_kernel(const __grid_constant__ ActivateArgs args) {
  for_own_items(args.out.width / kWidth, [&](int item) {
    const int at = item * kWidth;
    auto values = load_floats<kWidth>(row_start<T>(args.gate, row_index()) + at);
#pragma unroll
    for (float& value : values.at) value = apply(args.activation, value);
    if (args.up.data != nullptr) multiply_by(values, 1, row_start<T>(args.up, row_index()) + at);
    store_floats(row_start<T>(args.out, row_index()) + at, values);
  });
}

struct FillParams {
  Rows rows;
  const float* values = nullptr;
};

template <typename T, int kWidth>
__global__ void __launch_bounds__(kRowThreads)
    fill_kernel(const __grid_constant__ FillParams params) {
  for_own_items(params.rows.width / kWidth, [&](int item) {
    Vector<float, kWidth> values = {};
    if (params.values != nullptr) values = load_floats<kWidth>(params.values + item * kWidth);
    store_floats(row_start<T>(params.rows, row_index()) + item * kWidth, values);
  });
}

struct CapParams {
  Rows rows;
  float limit = 0;
};

__global__ void __launch_bounds__(kRowThreads)
    cap_kernel(const __grid_constant__ CapParams params) {
  float* row = row_start<float>(params.rows, row_index());
  for_own_items(params.rows.width,
                [&](int i) { row[i] = params.limit * tanhf(row[i] / params.limit); });
}

}  // namespace

void embed(const EmbedArgs& args, const Queue& queue) {
  const Rows& out = args.out;
  if (is_empty(out)) return;
  const auto& matrix = static_cast<const DeviceMatrix&>(*args.table);
  const Rows table{matrix.data.get(), out.dtype, matrix.outputs, matrix.inputs, matrix.inputs};
  with_vector_type(out.dtype, are_wide({out, table}), [&]<typename T>(T, auto width) {
    launch(embed_kernel<T, width()>, row_shape(out.count, out.width / width()), queue.stream(),
           EmbedParams{args, table});
  });
}

void activate(const ActivateArgs& args, const Queue& queue) {
  const Rows& out = args.out;
  if (is_empty(out)) return;
  with_vector_type(out.dtype, are_wide({args.gate, args.up, out}), [&]<typename T>(T, auto width) {
    launch(activate_kernel<T, width()>, row_shape(out.count, out.width / width()), queue.stream(),
           args);
  });
}

void fill_rows(const Rows& rows, const float* values, const Queue& queue) {
  if (is_empty(rows)) return;
  const auto fill = [&]<typename T>(T, auto width) {
    launch(fill_kernel<T, width()>, row_shape(rows.count, rows.width / width()), queue.stream(),
           FillParams{rows, values});
  };
  if (rows.dtype == DType::float32) return fill(0.0F, std::integral_constant<int, 1>{});
  with_vector_type(rows.dtype, are_wide({rows}, {values}), fill);
}

void soft_cap(const Rows& rows, float limit, const Queue& queue) {
  if (is_empty(rows)) return;
  launch(cap_kernel, row_shape(rows.count, rows.width), queue.stream(), CapParams{rows, limit});
}

}  // namespace lockstep::cuda
