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

/// How many times smaller `shrunk_e4m3` is than the true number.
inline constexpr float kE4m3Shrinkage = 0x1p120F;

/// The E4M3 numbers in the top byte of each lane. NaN is lost. Subnormal codes become subnormal
/// floats, which Intel's chips multiply slowly. But those are rare, and any other way is slower.
HWY_INLINE Floats shrunk_e4m3(Words codes) {
  return from_bits(hn::BitCast(kWords, hn::ShiftRight<4>(hn::BitCast(kInts, codes))) &
                   word(0x87f00000));
}

/// Words with one of their bytes on top. It may load the three bytes before them.
HWY_INLINE Words load_raised(const uint32_t* words, int byte) {
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
  const auto* from = reinterpret_cast<const uint8_t*>(words) + byte - 3;
  return hn::BitCast(kWords, hn::LoadU(hn::ScalableTag<uint8_t>(), from));
#else
  return hn::ShiftLeftSame(hn::LoadU(kWords, words), 24 - 8 * byte);
#endif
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

  /// `half` is of the block's inputs, if the layout has halves.
  HWY_INLINE Scaling(const quantized::Layout& layout, const QuantizedBlock& block, int column,
                     int half = 0) {
    using quantized::Int4;
    const std::byte* from = block.header + half * layout.scale_bytes;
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
      scales = shrunk_e4m3(hn::ShiftLeft<24>(load_bits(bytes))) * splat(kE4m3Shrinkage) *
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
/// rows from `column` on.
template <Quantization kCodes, int kVectors, typename Visitor>
HWY_INLINE void for_each_weight(const quantized::Layout& layout, const QuantizedBlock& block,
                                int column, const Visitor& visit) {
  using Format = quantized::Codes<quantized::code_bits(kCodes)>;
  constexpr int kRun = 8;
  Floats scales[kVectors];
  Floats zeros[kVectors];
  const auto read_header = [&](int half) LOCKSTEP_INLINE_LAMBDA {
    LOCKSTEP_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Scaling scaling(layout, block, column + v * kLanes, half);
      scales[v] = scaling.scales * splat(kCodes == Quantization::fp8 ? kE4m3Shrinkage : 1);
      zeros[v] = hn::ConvertTo(kFloats, scaling.quarters) * splat(0.25F);
    }
  };
  read_header(0);
  const auto* run = reinterpret_cast<const uint32_t*>(block.codes) + column;
#pragma GCC unroll 1
  for (int first = 0; first < kGroup; first += kRun, run += Format::word_of(kRun) * kPanel) {
    if (kCodes == Quantization::fp4 && first == kGroup / 2 && layout.halves > 1) read_header(1);
    LOCKSTEP_UNROLL
    for (int i = 0; i < kRun * kVectors; ++i) {
      const int input = i / kVectors;
      const int v = i % kVectors;
      const uint32_t* words = run + Format::word_of(input) * kPanel + v * kLanes;
      const Words codes = hn::ShiftRightSame(hn::LoadU(kWords, words), Format::shift_of(input));
      const Ints integers = hn::BitCast(kInts, codes & word((1 << Format::kBits) - 1));
      const Floats values = kCodes == Quantization::fp8 ? shrunk_e4m3(load_raised(words, input % 4))
                            : kCodes == Quantization::fp4
                                ? e2m1_values(codes)
                                : hn::ConvertTo(kFloats, integers) - zeros[v];
      visit(first + input, v, values * scales[v]);
    }
  }
}

/// Writes the weights of two vectors of outputs, from `output` on, as [inputs, 2 * kLanes]. The
/// inputs start and end with blocks, and a block's worth of floats after them may be overwritten.
void stage_quantized(const quantized::Weights& weights, int output, Range inputs, float* to);

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
