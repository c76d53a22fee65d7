// What cuBLASLt needs around a product with quantised weights.

#include "kernels/cuda/quantized/operations.h"
#include "kernels/cuda/quantized/unpack.cuh"
#include "kernels/cuda/rows.cuh"

namespace lockstep::cuda {
namespace {

using quantized::kPanel;

struct UnpackParams {
  quantized::Layout layout;
  const std::byte* weights = nullptr;
  int first_panel = 0;
  Rows to;
};

/// The grid's x is a panel, and a warp has one block of it.
template <typename T, typename Format>
__global__ void __launch_bounds__(kRowThreads)
    unpack_kernel(const __grid_constant__ UnpackParams params) {
  using Own = Unpacker<T, Format>;
  const quantized::Layout& layout = params.layout;
  const int panel = params.first_panel + row_index();
  const int first_row = lane_index() / 4 * 4;
  const int within = lane_index() % 4 * kWide;
  for_own_items(layout.blocks * kWarpSize, [&](int item) {
    const int block = item / kWarpSize;
    const Range span = span_of(layout, block);
    if (within >= span.count) return;
    Own unpacker(layout);
    typename Own::Words words[Own::kLaneWords];
    if (unpacker.is_in_rows()) {
      const Fp8Rows rows{layout};
      Own::read_rows(params.weights + rows.code_at(panel * kPanel + first_row, span.first + within),
                     layout.inputs, words);
    } else {
      const std::byte* codes = params.weights + panel * layout.panel_bytes + layout.codes_at(block);
#pragma unroll
      for (int word = 0; word < Own::kLaneWords; ++word)
        words[word] = *reinterpret_cast<const typename Own::Words*>(codes + Own::offset_of(word));
    }
    unpacker.read_header(params.weights +
                         (unpacker.is_in_rows()
                              ? Fp8Rows{layout}.scale_at(panel * kPanel, span.first)
                              : panel * layout.panel_bytes + layout.header_at(block)));
    LanePairs pairs;
    unpacker.unpack(words, pairs);
    if (unpacker.leaves_scales() || layout.lead_bytes > 0) {
      Vector<float, 4> scales = row_scales_of(layout, params.weights, panel);
#pragma unroll
      for (int row = 0; row < 4; ++row)
        scales.at[row] *= unpacker.leaves_scales() ? unpacker.scale(row) : 1;
      Own::scale_pairs(scales, pairs);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = row_index() * kPanel + first_row + i;
      if (row >= params.to.count) return;
      *reinterpret_cast<uint4*>(row_start<T>(params.to, row) + span.first + within) = {
          pairs[i][0], pairs[i][1], pairs[i][2], pairs[i][3]};
    }
  });
}

constexpr float kLargestE4m3 = 448;

/// To the nearest even, without the instruction that sm_80 lacks. `value` is within range.
__device__ __forceinline__ uint32_t e4m3_code(float value) {
  const uint32_t bits = __float_as_uint(value * 0x1p-120F);
  const uint32_t rounded = bits + 0x7ffff + (bits >> 20 & 1);
  return (rounded >> 20 & 0x7f) | (bits >> 24 & 0x80);
}

/// As bits, in whose order NaN is the largest. It is above 0, so it may divide.
__device__ __forceinline__ uint32_t largest_of(const Vector<float, kWide>& values) {
  uint32_t largest = __float_as_uint(0x1p-100F);
#pragma unroll
  for (const float value : values.at) largest = max(largest, __float_as_uint(value) & 0x7fffffff);
  return largest;
}

struct RoundParams {
  Rows in;
  Rows codes;
  float* scales = nullptr;
};

/// Of this block's row. Returns the scale.
__device__ __forceinline__ float write_codes(const RoundParams& params, int item,
                                             const Vector<float, kWide>& values, uint32_t largest) {
  const float factor = __fdividef(kLargestE4m3, __uint_as_float(largest));
  Vector<uint32_t, 2> words = {};
#pragma unroll
  for (int i = 0; i < kWide; ++i) words.at[i / 4] |= e4m3_code(values.at[i] * factor) << i % 4 * 8;
  reinterpret_cast<Vector<uint32_t, 2>*>(row_start<uint8_t>(params.codes, row_index()))[item] =
      words;
  return __uint_as_float(largest) * (1 / kLargestE4m3);
}

template <typename T>
__global__ void __launch_bounds__(kRowThreads)
    round_groups_kernel(const __grid_constant__ RoundParams params) {
  constexpr int kLanes = kFp8Block / kWide;
  const int items = params.in.width / kWide;
  for_own_items(round_up(items, int{kWarpSize}), [&](int item) {
    Vector<float, kWide> values = {};
    if (item < items)
      values = load_floats<kWide>(row_start<T>(params.in, row_index()) + item * kWide);
    const uint32_t largest = warp_reduce<kLanes>(largest_of(values), Largest());
    if (item >= items) return;
    const float scale = write_codes(params, item, values, largest);
    if (item % kLanes == 0) params.scales[item / kLanes * params.in.count + row_index()] = scale;
  });
}

/// A block has a row, and reads it the second time from its cache.
template <typename T>
__global__ void __launch_bounds__(kRowThreads)
    round_rows_kernel(const __grid_constant__ RoundParams params) {
  const T* row = row_start<T>(params.in, row_index());
  const int items = params.in.width / kWide;
  uint32_t largest = 0;
#pragma unroll 4
  for (int item = thread_index(); item < items; item += kRowThreads)
    largest = max(largest, largest_of(load_floats<kWide>(row + item * kWide)));
  largest = block_reduce<kRowThreads>(largest, Largest(), shared_memory());
  for_own_items(items, [&](int item) {
    const float scale = write_codes(params, item, load_floats<kWide>(row + item * kWide), largest);
    if (item == 0) params.scales[row_index()] = scale;
  });
}

template <typename T>
__global__ void __launch_bounds__(kRowThreads)
    rescale_kernel(const __grid_constant__ RescaleArgs args) {
  const float scale = args.row_scales[row_index()] * args.factor;
  for_own_items(args.out.width / kWide, [&](int item) {
    T* out = row_start<T>(args.out, row_index()) + item * kWide;
    auto values = load_floats<kWide>(out);
    multiply_by(values, scale, args.column_scales + item * kWide);
    if (args.bias != nullptr) {
#pragma unroll
      for (int i = 0; i < kWide; ++i) values.at[i] += args.bias[item * kWide + i];
    }
    store_floats(out, values);
  });
}

}  // namespace

void unpack_rows(const quantized::Weights& weights, int first_output, const Rows& to,
                 const Queue& queue) {
  const quantized::Layout& layout = weights.layout;
  with_half_type(to.dtype, [&]<typename T>(T) {
    with_code_width(layout.form.codes, [&]<typename Format>(Format) {
      launch(unpack_kernel<T, Format>,
             row_shape(ceil_div(to.count, kPanel), int64_t{layout.blocks} * kWarpSize),
             queue.stream(), UnpackParams{layout, weights.data.get(), first_output / kPanel, to});
    });
  });
}

void round_to_fp8(const Rows& in, bool by_group, const Rows& codes, float* scales,
                  const Queue& queue) {
  const RoundParams params{in, codes, scales};
  with_half_type(in.dtype, [&]<typename T>(T) {
    if (by_group)
      return launch(round_groups_kernel<T>, row_shape(in.count, in.width / kWide), queue.stream(),
                    params);
    launch(round_rows_kernel<T>,
           LaunchShape{dim3(in.count), kRowThreads, sizeof(uint32_t) * kRowThreads / kWarpSize},
           queue.stream(), params);
  });
}

void rescale(const RescaleArgs& args, const Queue& queue) {
  with_half_type(args.out.dtype, [&]<typename T>(T) {
    launch(rescale_kernel<T>, row_shape(args.out.count, args.out.width / kWide), queue.stream(),
           args);
  });
}

}  // namespace lockstep::cuda
