#pragma once

// Ways to add, in each 32-bit lane, the products of four weight codes and four signed bytes. All
// are exact, so the choice between them changes no bits. Highway has none of these instructions.

#include <cstring>
#include <type_traits>

#include "kernels/cpu/simd/dequantize.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {

/// E2M1 numbers are multiplied as the integers `2 value + kZero`.
struct Fp4 : quantized::Codes<4> {
  static constexpr int kZero = 12;
};

/// The runs of a group whose products are added up and scaled apart. NVFP4 has a scale for each.
template <typename Format>
inline constexpr int kParts = std::is_same_v<Format, Fp4> ? 2 : 1;

/// What turns the products of a group of activations with some weights' codes into a float.
struct InputTerms {
  float scale;
  // The sum of the group's codes, in the forms that take each format's zero off a dot product.
  int32_t int8_start;
  float quarter_sum;
  float first_half_quarter_sum;
};

/// One group of one row of activations, each of which is near `scale * code`.
struct InputGroup : InputTerms {
  int8_t codes[kGroup];
};

HWY_INLINE Ints splat_word(const void* words, int index) {
  int32_t value = 0;
  std::memcpy(&value, static_cast<const int32_t*>(words) + index, sizeof(value));
  return hn::Set(kInts, value);
}

struct WholeSums {
  using Input = InputGroup;
  static HWY_INLINE Ints total(Ints sums) { return sums; }
};

#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2

using RawInts = decltype(Ints().raw);

// VNNI is in assembly, since the functions around it must also run on chips without it.
#if HWY_TARGET == HWY_AVX3
HWY_INLINE RawInts add_quad_products(RawInts sums, RawInts a, RawInts b) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}
HWY_INLINE RawInts pair_products(RawInts a, RawInts b) { return _mm512_maddubs_epi16(a, b); }
HWY_INLINE RawInts short_products(RawInts a, RawInts b) { return _mm512_madd_epi16(a, b); }
#else
HWY_INLINE RawInts add_quad_products(RawInts sums, RawInts a, RawInts b) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
  return sums;
}
HWY_INLINE RawInts pair_products(RawInts a, RawInts b) { return _mm256_maddubs_epi16(a, b); }
HWY_INLINE RawInts short_products(RawInts a, RawInts b) { return _mm256_madd_epi16(a, b); }
#endif

HWY_INLINE RawInts join_pairs(RawInts a) {
  return short_products(a, hn::Set(kInts, 0x00010001).raw);
}

HWY_INLINE Ints add_shorts(Ints a, Ints b) {
  using Shorts = hn::Vec<hn::ScalableTag<int16_t>>;
  return {(Shorts{a.raw} + Shorts{b.raw}).raw};
}

template <typename Format>
struct VnniDot : WholeSums {
  static HWY_INLINE Ints add(Ints sums, Ints codes, const Input& in, int quad) {
    return {add_quad_products(sums.raw, codes.raw, splat_word(in.codes, quad).raw)};
  }
};

/// Stops the compiler from regrouping a chain of additions, which would spill its terms.
HWY_INLINE Ints in_order(Ints sums) {
  asm("" : "+v"(sums.raw));
  return sums;
}

inline constexpr hn::FixedTag<int8_t, kGroup> kGroupBytes;

/// The sum of the products of two vectors of a group's pairs.
template <typename Shorts>
HWY_INLINE int32_t group_dot(Shorts a, Shorts b) {
  const hn::FixedTag<int32_t, kGroup / 4> quads;
  return hn::GetLane(hn::SumOfLanes(quads, hn::Vec256<int32_t>{_mm256_madd_epi16(a.raw, b.raw)}));
}

template <typename Format>
struct PlainDot;

/// Two whole codes times two inputs could overflow 16 bits, so the weights take the inputs' signs.
/// One exclusive-or turns a code into its weight w, or into -w - 1, and the start makes up the 1.
template <>
struct PlainDot<quantized::Int8> : WholeSums {
  struct Input : InputTerms {
    HWY_INLINE explicit Input(const InputGroup& from) : InputTerms(from) {
      const auto codes = hn::LoadU(kGroupBytes, from.codes);
      const auto negative = hn::BroadcastSignBit(codes);
      hn::StoreU(hn::Abs(codes), kGroupBytes, magnitudes);
      hn::StoreU(negative ^ hn::Set(kGroupBytes, -128), kGroupBytes, flips);
      const hn::Vec256<int16_t> pairs{_mm256_maddubs_epi16(hn::Abs(codes).raw, negative.raw)};
      int8_start = group_dot(pairs, hn::Set(hn::DFromV<decltype(pairs)>(), -1));
    }

    int8_t magnitudes[kGroup];
    int8_t flips[kGroup];
  };

  static HWY_INLINE Ints add(Ints sums, Ints codes, const Input& in, int quad) {
    const Ints weights = codes ^ splat_word(in.flips, quad);
    const RawInts pairs = pair_products(splat_word(in.magnitudes, quad).raw, weights.raw);
    return in_order(sums + Ints{join_pairs(pairs)});
  }
};

/// Half of a group's products fit in 16 bits: 16 * 15 * 127 is below 2^15.
template <>
struct PlainDot<quantized::Int4> {
  using Input = InputGroup;

  static HWY_INLINE Ints add(Ints sums, Ints codes, const Input& in, int quad) {
    return in_order(add_shorts(sums, {pair_products(codes.raw, splat_word(in.codes, quad).raw)}));
  }
  static HWY_INLINE Ints total(Ints sums) { return {join_pairs(sums.raw)}; }
};

/// So do half of a part's: 8 * 24 * 127.
template <>
struct PlainDot<Fp4> : PlainDot<quantized::Int4> {};

#else

template <typename Format>
struct PlainDot : WholeSums {
  static HWY_INLINE Ints add(Ints sums, Ints codes, const Input& in, int quad) {
    const Ints inputs = splat_word(in.codes, quad);
    LOCKSTEP_UNROLL
    for (int shift = 0; shift < 32; shift += 8) {
      const Ints code = hn::ShiftRightSame(codes, shift) & hn::Set(kInts, 0xff);
      sums += code * hn::ShiftRight<24>(hn::ShiftLeftSame(inputs, 24 - shift));
    }
    return sums;
  }
};

template <typename Format>
using VnniDot = PlainDot<Format>;

#endif

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
