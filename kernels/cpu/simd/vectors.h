#pragma once

// The vector types of the instruction set being built, and what Highway lacks for them.

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>

/// Unrolls the next loop, so that the arrays that it indexes can live in registers.
#define LOCKSTEP_UNROLL _Pragma("GCC unroll 32")

#define LOCKSTEP_INLINE_LAMBDA __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> kFloats;
inline constexpr hn::ScalableTag<uint32_t> kWords;
inline constexpr hn::ScalableTag<int32_t> kInts;
inline constexpr hn::ScalableTag<double> kDoubles;
/// As many floats as a vector has doubles.
inline constexpr hn::Rebind<float, hn::ScalableTag<double>> kNarrowedDoubles;
using Floats = hn::Vec<hn::ScalableTag<float>>;
using Doubles = hn::Vec<hn::ScalableTag<double>>;
using Words = hn::Vec<hn::ScalableTag<uint32_t>>;

inline constexpr int kLanes = HWY_LANES(float);
inline constexpr int kDoubleLanes = HWY_LANES(double);
inline constexpr int kRegisters = kLanes == 16 ? 32 : 16;
inline constexpr int kCacheLine = 64;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

HWY_INLINE Floats splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Words word(uint32_t value) { return hn::Set(kWords, value); }
HWY_INLINE Floats load(const float* from) { return hn::LoadU(kFloats, from); }
HWY_INLINE void store(Floats values, float* to) { hn::StoreU(values, kFloats, to); }
HWY_INLINE Words bits_of(Floats values) { return hn::BitCast(kWords, values); }
HWY_INLINE Floats from_bits(Words bits) { return hn::BitCast(kFloats, bits); }
HWY_INLINE float sum_of(Floats values) { return hn::GetLane(hn::SumOfLanes(kFloats, values)); }
HWY_INLINE void prefetch(const void* address) { __builtin_prefetch(address); }
/// Only as far as the second-level cache, which can wait for more lines at once.
HWY_INLINE void prefetch_far(const void* address) { __builtin_prefetch(address, 0, 2); }

HWY_INLINE float max_of(Floats values) {
  // Where Highway emulates vectors, its maximum is never below the lowest finite number.
  if (HWY_TARGET == HWY_EMU128 && hn::AllTrue(kFloats, values == splat(-kInfinity)))
    return -kInfinity;
  return hn::GetLane(hn::MaxOfLanes(kFloats, values));
}

/// Stops the compiler from keeping addresses that it derived from the pointer earlier. It would
/// spill them, or park them in vector registers.
template <typename T>
HWY_INLINE void forget_origin(T*& pointer) {
  asm("" : "+r"(pointer));
}

/// The same, and no two calls are merged.
template <typename T>
HWY_INLINE void forget_origin_anew(T*& pointer) {
  asm volatile("" : "+r"(pointer));
}

/// `sum += a * b`, fused. In a loop that fills the registers, GCC would reorder these and move the
/// sums around, and so spill them.
HWY_INLINE void add_product(Floats a, Floats b, Floats& sum) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
#else
  sum = hn::MulAdd(a, b, sum);
#endif
}

/// `kLanes` doubles, rounded to float.
template <typename Tag = hn::ScalableTag<float>>
HWY_INLINE Floats load_doubles(const double* from, Tag tag = {}) {
  const auto low = hn::DemoteTo(kNarrowedDoubles, hn::LoadU(kDoubles, from));
  if constexpr (hn::MaxLanes(Tag{}) == 1) {
    return hn::BitCast(tag, low);
  } else {
    const auto high = hn::DemoteTo(kNarrowedDoubles, hn::LoadU(kDoubles, from + kDoubleLanes));
    return Combine(tag, high, low);
  }
}

/// Calls `visit(doubles, first_lane)` on each part of a vector.
template <typename Visitor, typename Tag = hn::ScalableTag<float>>
HWY_INLINE void for_each_widened(hn::Vec<Tag> values, const Visitor& visit) {
  if constexpr (hn::MaxLanes(Tag{}) == 1) {
    visit(hn::PromoteTo(kDoubles, values), 0);
  } else {
    visit(hn::PromoteTo(kDoubles, LowerHalf(kNarrowedDoubles, values)), 0);
    visit(hn::PromoteTo(kDoubles, UpperHalf(kNarrowedDoubles, values)), kDoubleLanes);
  }
}

/// Four words from each row, side by side.
template <typename Tag>
HWY_INLINE hn::Vec<Tag> load_quads(Tag tag, const std::byte* const* rows, size_t offset) {
  if constexpr (hn::MaxLanes(Tag{}) == 4) {
    return hn::LoadU(tag, reinterpret_cast<const float*>(rows[0] + offset));
  } else {
    const hn::Half<Tag> half;
    return Combine(tag, load_quads(half, rows + hn::MaxLanes(Tag{}) / 2, offset),
                   load_quads(half, rows, offset));
  }
}

/// Lane i of `columns[c]` becomes the 32-bit word c after `rows[i] + offset`.
template <typename Tag = hn::ScalableTag<float>>
HWY_INLINE void load_transposed(const std::byte* const* rows, size_t offset,
                                hn::Vec<Tag> (&columns)[4], Tag tag = {}) {
  if constexpr (hn::MaxLanes(Tag{}) == 1) {
    for (int c = 0; c < 4; ++c) {
      columns[c] = hn::LoadU(tag, reinterpret_cast<const float*>(rows[0] + offset) + c);
    }
  } else {
    const auto r0 = load_quads(tag, rows, offset);
    const auto r1 = load_quads(tag, rows + 1, offset);
    const auto r2 = load_quads(tag, rows + 2, offset);
    const auto r3 = load_quads(tag, rows + 3, offset);
    const auto low02 = InterleaveLower(tag, r0, r2);
    const auto low13 = InterleaveLower(tag, r1, r3);
    const auto high02 = InterleaveUpper(tag, r0, r2);
    const auto high13 = InterleaveUpper(tag, r1, r3);
    columns[0] = InterleaveLower(tag, low02, low13);
    columns[1] = InterleaveUpper(tag, low02, low13);
    columns[2] = InterleaveLower(tag, high02, high13);
    columns[3] = InterleaveUpper(tag, high02, high13);
  }
}

/// Each x becomes e to the x, within 2 units in the last place. It is exactly 1 at 0, and 0 from
/// -88 down. x must not be above 88. Each step waits for the last, so several at once are quicker.
template <int kCount>
HWY_INLINE void exponentiate(Floats (&x)[kCount]) {
  // Adding this rounds to an integer, and leaves that power of two's exponent in the low bits.
  const Floats magic = splat(0x1.8p23F + 127);
  const Floats log2e = splat(1.44269504F);
  Floats shifted[kCount];
  Floats power[kCount];
  LOCKSTEP_UNROLL
  for (int i = 0; i < kCount; ++i) {
    x[i] = hn::Max(splat(-88), x[i]);
    shifted[i] = hn::MulAdd(x[i], log2e, magic);
    power[i] = splat(0.00132647273F);
  }
  LOCKSTEP_UNROLL
  for (int i = 0; i < kCount; ++i) x[i] = hn::MulAdd(x[i], log2e, magic - shifted[i]);
  LOCKSTEP_UNROLL
  for (const float coefficient :
       {0.00967151305F, 0.0555073375F, 0.240222421F, 0.693146978F, 1.0F}) {
    LOCKSTEP_UNROLL
    for (int i = 0; i < kCount; ++i) power[i] = hn::MulAdd(power[i], x[i], splat(coefficient));
  }
  LOCKSTEP_UNROLL
  for (int i = 0; i < kCount; ++i) {
    x[i] = power[i] * from_bits(hn::ShiftLeft<23>(bits_of(shifted[i])));
  }
}

HWY_INLINE Floats exponential(Floats x) {
  Floats one[] = {x};
  exponentiate(one);
  return one[0];
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
