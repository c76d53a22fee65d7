#pragma once

// Turns a block's codes into float32 weights, for a vector of its rows at a time.

#include "kernels/cpu/simd/formats.h"
#include "kernels/quantized/format.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {

using Ints = hn::Vec<hn::ScalableTag<int32_t>>;
using quantized::kGroup;
using quantized::kPanel;

inline constexpr int kPanelVectors = kPanel / kLanes;

/// E4M3 numbers over 256, by way of float16, whose subnormal numbers cost no time. NaN is lost.
HWY_INLINE Floats load_shrunk_e4m3(const std::byte* from) {
  if constexpr (std::is_same_v<Float16, HardwareFloat16>) {
    const SameLanes<int16_t> shorts;
    const auto bytes = hn::LoadU(SameLanes<int8_t>(), reinterpret_cast<const int8_t*>(from));
    const auto halves = hn::ShiftLeft<7>(hn::PromoteTo(shorts, bytes)) & hn::Set(shorts, ~0x4000);
    return hn::PromoteTo(kFloats, hn::BitCast(SameLanes<hwy::float16_t>(), halves));
  } else {
    return Fp8E4m3::load(reinterpret_cast<const uint8_t*>(from)) * splat(0x1p-8F);
  }
}

/// The E2M1 numbers in the low four bits of each lane.
HWY_INLINE Floats e2m1_values(Words codes) {
#if HWY_TARGET == HWY_AVX3
  return {_mm512_permutexvar_ps(codes.raw, _mm512_setr_ps(0, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.0F,
                                                          -0.5F, -1, -1.5F, -2, -3, -4, -6))};
#else
#if HWY_TARGET == HWY_AVX2
  const Floats size{
      _mm256_permutevar8x32_ps(_mm256_setr_ps(0, 0.5F, 1, 1.5F, 2, 3, 4, 6), codes.raw)};
#else
  const Words low = codes & word(7);
  const Floats subnormal = hn::ConvertTo(kFloats, hn::BitCast(kInts, low)) * splat(0.5F);
  const Floats size = hn::IfThenElse(subnormal < splat(1), subnormal,
                                     from_bits(hn::ShiftLeft<22>(low) + bits_of(splat(0.5F))));
#endif
  return hn::CopySignToAbs(size, from_bits(hn::ShiftLeft<28>(codes)));
#endif
}

/// One block of a panel.
struct QuantizedBlock {
  HWY_INLINE QuantizedBlock(const std::byte* panel, const quantized::BlockCursor& at)
      : panel(panel), header(panel + at.header), codes(panel + at.codes) {}

  HWY_INLINE const int32_t* words() const { return reinterpret_cast<const int32_t*>(codes); }

  const std::byte* panel;
  const std::byte* header;
  const std::byte* codes;
};

/// The scales and zeros of a vector of a block's rows.
struct Scaling {
  Scaling() = default;

  /// `half` is of the block's inputs.
  HWY_INLINE Scaling(const quantized::Layout& layout, const QuantizedBlock& block, int column,
                     int half = 0) {
    using quantized::Int4;
    const std::byte* from = block.header + (layout.halves > 1 ? half * layout.scale_bytes : 0);
    const auto* shorts = reinterpret_cast<const uint16_t*>(from) + column;
    const bool is_int4 = layout.form.codes == Quantization::int4;
    const ScaleType type = layout.form.scales;
    if (type == ScaleType::own && is_int4) {
      const Words headers = load_bits(shorts);
      const Words low = hn::ShiftLeft<Int4::kScaleShift>(headers & word(Int4::kScaleMask));
      scales = from_bits(low | word(Int4::kHighExponent)) * splat(Int4::kScaleFactor);
      quarters = hn::BitCast(kInts, headers & word(Int4::kZeroMask));
      return;
    }
    const auto* bytes = reinterpret_cast<const uint8_t*>(from) + column;
    if (type == ScaleType::own || type == ScaleType::bfloat16) {
      scales = BFloat16::load(shorts);
    } else if (type == ScaleType::float16) {
      scales = Float16::load(shorts);
    } else if (type == ScaleType::float32) {
      scales = load(reinterpret_cast<const float*>(from) + column);
    } else if (type == ScaleType::e8m0) {
      // The least of them, 2^-127, is subnormal.
      scales = from_bits(hn::Max(hn::ShiftLeft<23>(load_bits(bytes)), word(1 << 22)));
    } else {
      scales = load_shrunk_e4m3(from + column) * splat(256) *
               load(reinterpret_cast<const float*>(block.panel) + column);
    }
    quarters = layout.form.zeros
                   ? hn::BitCast(kInts, hn::ShiftLeft<2>(load_bits(bytes + layout.scale_bytes)))
                   : hn::Set(kInts, is_int4 ? 4 * 8 : 4 * quantized::Int8::kZero);
  }

  Floats scales;
  Ints quarters;  ///< The zeros, times 4.
};

/// Calls `visit(input, vector, weights)` for a block's inputs in order, and for `kVectors` of its
/// rows from `column` on. FP8 codes are as `order_by_input` leaves them.
template <Quantization kCodes, int kVectors, typename Visitor>
HWY_INLINE void for_each_weight(const quantized::Layout& layout, const QuantizedBlock& block,
                                int column, const Visitor& visit) {
  using Format = quantized::Codes<quantized::code_bits(kCodes)>;
  constexpr int kRun = 8;
#pragma GCC unroll 1
  for (int half = 0; half < 2; ++half) {
    Floats scales[kVectors];
    Floats zeros[kVectors];
    LOCKSTEP_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Scaling scaling(layout, block, column + v * kLanes, half);
      scales[v] = kCodes == Quantization::fp8 ? scaling.scales * splat(256) : scaling.scales;
      zeros[v] = hn::ConvertTo(kFloats, scaling.quarters) * splat(0.25F);
    }
#pragma GCC unroll 1
    for (int first = half * kGroup / 2; first < (half + 1) * kGroup / 2; first += kRun) {
      const std::byte* run = block.codes + first / kRun * (kPanel * Format::kBits);
      LOCKSTEP_UNROLL
      for (int i = 0; i < kRun * kVectors; ++i) {
        const int input = i / kVectors;
        const int v = i % kVectors;
        const int row = column + v * kLanes;
        Floats values;
        if constexpr (kCodes == Quantization::fp8) {
          values = load_shrunk_e4m3(run + input * kPanel + row);
        } else {
          const auto* words = reinterpret_cast<const uint32_t*>(run);
          Words codes = hn::LoadU(kWords, words + Format::word_of(input) * kPanel + row);
          if (input > 0) codes = hn::ShiftRightSame(codes, Format::shift_of(input));
          const Ints integers = hn::BitCast(kInts, codes & word((1 << Format::kBits) - 1));
          values = kCodes == Quantization::fp4 ? e2m1_values(codes)
                                               : hn::ConvertTo(kFloats, integers) - zeros[v];
        }
        visit(first + input, v, values * scales[v]);
      }
    }
  }
}

/// Writes the weights of two vectors of outputs, from `output` on, as [inputs, 2 * kLanes]. The
/// inputs start and end with blocks, and a block's worth of floats after them may be overwritten.
void stage_quantized(const quantized::Weights& weights, int output, Range inputs, float* to);

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
