#pragma once

// What the 32-bit words of a product's operands hold. Sums are always float32.

#include "kernels/cpu/simd/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {

/// Each word is one float32.
struct FloatMath {
  static constexpr int kPerWord = 1;
  static HWY_INLINE void multiply_add(Floats a, Floats b, Floats& sum) { add_product(a, b, sum); }
  /// Multiplies by a power of two from 1 up.
  static HWY_INLINE Floats enlarge(Floats words, Floats factor) { return words * factor; }
  /// Stores two vectors as operands.
  static HWY_INLINE void store_two(Floats first, Floats second, float* to) {
    store(first, to);
    store(second, to + kLanes);
  }
};

#if HWY_TARGET == HWY_AVX3
/// Each word is two bfloat16, which doubles the rate. Highway lacks these two instructions, and as
/// assembly they need no build of their own. Use it only with `Context::has_bfloat16_dot`.
struct PairMath {
  static constexpr int kPerWord = 2;
  static HWY_INLINE void multiply_add(Floats a, Floats b, Floats& sum) {
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  }
  /// For numbers that are normal or zero, and stay finite.
  static HWY_INLINE Floats enlarge(Floats words, Floats factor) {
    const __m512i pairs = bits_of(words).raw;
    const Floats raise = from_bits(bits_of(factor) - bits_of(splat(1)));
    const __mmask32 nonzero = _mm512_test_epi16_mask(pairs, _mm512_set1_epi16(INT16_MAX));
    const __m512i both = (hn::ShiftRight<16>(bits_of(raise)) | bits_of(raise)).raw;
    return from_bits({_mm512_mask_add_epi16(pairs, nonzero, pairs, both)});
  }
  /// Rounds to nearest even, and subnormal numbers to zero.
  static HWY_INLINE Floats narrow(Floats first, Floats second) {
    Floats pairs;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs.raw) : "v"(first.raw), "v"(second.raw));
    return pairs;
  }
  static HWY_INLINE void store_two(Floats first, Floats second, float* to) {
    store(narrow(first, second), to);
  }
};
#else
using PairMath = FloatMath;
#endif

/// Lane by lane, the words of two vectors whose values bfloat16 holds exactly.
HWY_INLINE Floats pair_up(Floats first, Floats second) {
  return from_bits(hn::ShiftRight<16>(bits_of(first)) | bits_of(second));
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
