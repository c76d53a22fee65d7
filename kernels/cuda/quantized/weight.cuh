#pragma once

// One weight at a time, straight from the definition of its form.

#include "kernels/cuda/numbers.cuh"
#include "kernels/cuda/quantized/fp8_rows.h"

namespace lockstep::cuda {

// A small float's bits move to their place in a float32, and a power of two makes up for the other
// exponent bias. `pack_panels` has moved each NaN code's meaning into a scale.
__device__ __forceinline__ float e4m3_value(uint32_t code) {
  return __uint_as_float((code & 0x80) << 24 | (code & 0x7f) << 20) * 0x1p120F;
}

__device__ __forceinline__ float e2m1_value(uint32_t code) {
  return __uint_as_float((code & 8) << 28 | (code & 7) << 22) * 0x1p126F;
}

/// The least of them, 2^-127, is subnormal.
__device__ __forceinline__ float e8m0_value(uint32_t code) {
  return __uint_as_float(max(code << 23, 1U << 22));
}

/// The scale of a stored form's weight, with its row's scale in it. `place` is its input in
/// `block`.
__device__ __forceinline__ float scale_at(const quantized::Layout& layout, const std::byte* panel,
                                          int row, int block, int place) {
  const std::byte* header = panel + layout.header_at(block);
  const int index = place * layout.halves / quantized::kGroup * quantized::kPanel + row;
  switch (layout.form.scales) {
    case ScaleType::float32:
      return reinterpret_cast<const float*>(header)[index];
    case ScaleType::float16:
      return static_cast<float>(reinterpret_cast<const __half*>(header)[index]);
    case ScaleType::bfloat16:
      return static_cast<float>(reinterpret_cast<const __nv_bfloat16*>(header)[index]);
    case ScaleType::e8m0:
      return e8m0_value(static_cast<uint32_t>(header[index]));
    default:
      return e4m3_value(static_cast<uint32_t>(header[index])) *
             reinterpret_cast<const float*>(panel)[row];
  }
}

template <typename Format>
__device__ __forceinline__ uint32_t code_at(const std::byte* codes, int row, int place) {
  const auto* words = reinterpret_cast<const uint32_t*>(codes);
  return words[Format::word_of(place) * quantized::kPanel + row] >> Format::shift_of(place) &
         ((1U << Format::kBits) - 1);
}

/// If the form has no codes, the matrix is dense rows of T.
template <typename T>
__device__ __forceinline__ float weight_at(const quantized::Layout& layout, const std::byte* matrix,
                                           int output, int input) {
  using namespace quantized;
  const WeightForm& form = layout.form;
  if (form.codes == Quantization::none)
    return static_cast<float>(
        reinterpret_cast<const T*>(matrix)[int64_t{output} * layout.inputs + input]);
  if (layout.fp8_rows > 0) {
    const Fp8Rows rows{layout};
    return e4m3_value(static_cast<uint32_t>(matrix[rows.code_at(output, input)])) *
           *reinterpret_cast<const float*>(matrix + rows.scale_at(output, input));
  }
  const std::byte* panel = matrix + output / kPanel * layout.panel_bytes;
  const int row = output % kPanel;
  const int block = layout.block_of(input);
  const int place = input - layout.span_of(block).first;
  const std::byte* header = panel + layout.header_at(block);
  const bool bytes = code_bits(form.codes) == 8;
  if (!form.is_stored())
    return bytes ? weight_of<Int8>(header, row, place) : weight_of<Int4>(header, row, place);

  const std::byte* codes = panel + layout.codes_at(block);
  const uint32_t code = bytes ? code_at<Int8>(codes, row, place) : code_at<Int4>(codes, row, place);
  const float scale = scale_at(layout, panel, row, block, place);
  if (form.codes == Quantization::fp8) return e4m3_value(code) * scale;
  if (form.codes == Quantization::fp4) return e2m1_value(code) * scale;
  const int middle = bytes ? 128 : 8;
  const int zero = form.zeros ? static_cast<int>(header[layout.scale_bytes + row]) : middle;
  return static_cast<float>(static_cast<int>(code) - zero) * scale;
}

}  // namespace lockstep::cuda
