// The residual's update and the norm after it, with a block for each row.

#include "kernels/cuda/operations.h"
#include "kernels/cuda/rows.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kThreads = 512;

/// A thread's share of a row. Its first few vectors stay in registers between the passes, and any
/// others are read back from the residual.
template <typename T, int kWidth>
class NormRow {
  using Values = Vector<float, kWidth>;
  static constexpr int kKept = 2;
  static constexpr int kStep = kThreads * kWidth;

 public:
  __device__ explicit NormRow(const AddNormArgs& args)
      : args_(args), residual_(row_start<float>(args.residual, row_index())) {}

  __device__ __forceinline__ void add_update() {
    const float scale = args_.update_weight != nullptr ? update_scale() : 1;
    for_each<false>([&](int at, Values& values) {
      values = update(at);
      if (args_.update_weight != nullptr) multiply_by(values, scale, args_.update_weight + at);
      multiply_by(values, args_.update_scale);
      if (!args_.first) add_to(values, residual_ + at);
      multiply_by(values, args_.residual_scale);
      store_floats(residual_ + at, values);
    });
  }

  __device__ __forceinline__ void copy() {
    for_each<true>([&](int at, const Values& values) {
      store_floats(row_start<T>(args_.out, row_index()) + at, values);
    });
  }

  __device__ __forceinline__ void normalise() {
    const float centre = args_.centred ? mean_of([](float x) { return x; }) : 0;
    const float variance = mean_of([=](float x) { return (x - centre) * (x - centre); });
    const float scale = rsqrtf(variance + args_.epsilon);
    for_each<true>([&](int at, Values& values) {
#pragma unroll
      for (float& value : values.at) value -= centre;
      multiply_by(values, scale, args_.weight + at);
      if (args_.norm_bias != nullptr) add_to(values, args_.norm_bias + at);
      store_floats(row_start<T>(args_.out, row_index()) + at, values);
      if (args_.replace_residual) store_floats(residual_ + at, values);
    });
  }

 private:
  template <bool kRead, typename Visitor>
  __device__ __forceinline__ void for_each(Visitor visit) {
    int at = thread_index() * kWidth;
#pragma unroll
    for (int i = 0; i < kKept; ++i, at += kStep) {
      if (at < args_.out.width) visit(at, kept_[i]);
    }
#pragma unroll 1
    for (; at < args_.out.width; at += kStep) {
      Values values = kRead ? load_floats<kWidth>(residual_ + at) : Values{};
      visit(at, values);
    }
  }

  __device__ __forceinline__ float block_mean(float own_sum) const {
    return block_reduce<kThreads>(own_sum, Sum{}, shared_memory()) /
           static_cast<float>(args_.out.width);
  }

  template <typename Term>
  __device__ __forceinline__ float mean_of(Term term) {
    float sum = 0;
    for_each<true>([&](int /*at*/, const Values& values) {
#pragma unroll
      for (const float value : values.at) sum += term(value);
    });
    return block_mean(sum);
  }

  __device__ __forceinline__ Values update(int at) const {
    Values values = {};
    if (args_.update.data != nullptr && args_.update.dtype == DType::float64) {
      values = load_floats<kWidth>(row_start<double>(args_.update, row_index()) + at);
    } else if (args_.update.data != nullptr) {
      values = load_floats<kWidth>(row_start<T>(args_.update, row_index()) + at);
    }
    if (args_.bias != nullptr) add_to(values, args_.bias + at);
    return values;
  }

  __device__ __forceinline__ float update_scale() {
    float squares = 0;
    for_each<false>([&](int at, Values& /*values*/) { squares += sum_of_squares(update(at)); });
    return rsqrtf(block_mean(squares) + args_.epsilon);
  }

  const AddNormArgs& args_;
  float* residual_;
  Values kept_[kKept] = {};
};

template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads)
    add_norm_kernel(const __grid_constant__ AddNormArgs args) {
  NormRow<T, kWidth> row(args);
  row.add_update();
  args.weight != nullptr ? row.normalise() : row.copy();
}

}  // namespace

void add_norm(const AddNormArgs& args, const Queue& queue) {
  const Rows& out = args.out;
  if (is_empty(out)) return;
  const bool wide = are_wide({args.update, args.residual, out},
                             {args.bias, args.weight, args.norm_bias, args.update_weight});
  with_vector_type(out.dtype, wide, [&]<typename T>(T, auto width) {
    launch(add_norm_kernel<T, width()>,
           LaunchShape{.grid = dim3(out.count),
                       .threads = kThreads,
                       .shared_bytes = kThreads / kWarpSize * sizeof(float)},
           queue.stream(), args);
  });
}

}  // namespace lockstep::cuda
