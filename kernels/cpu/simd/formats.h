#pragma once

// Number formats. Each loads a vector of floats from `kLanes` stored elements, and stores one,
// rounding to nearest even. Those with less range than float32 saturate.

#include <algorithm>
#include <bit>
#include <cstring>
#include <type_traits>

#include "core/dtype.h"
#include "core/fail.h"
#include "kernels/cpu/simd/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {

template <typename T>
using SameLanes = hn::Rebind<T, hn::ScalableTag<float>>;

template <typename Bits>
HWY_INLINE Words load_bits(const Bits* from) {
  return hn::PromoteTo(kWords, hn::LoadU(SameLanes<Bits>(), from));
}

template <typename Bits>
HWY_INLINE void store_bits(Words bits, Bits* to) {
  hn::StoreU(hn::DemoteTo(SameLanes<Bits>(), hn::BitCast(kInts, bits)), SameLanes<Bits>(), to);
}

/// Keeps NaN, which Highway's `Min` and `Max` do not promise.
HWY_INLINE Floats saturate(Floats values, float largest) {
  return hn::IfThenElse(hn::Abs(values) > splat(largest), hn::CopySign(splat(largest), values),
                        values);
}

/// Drops the low bits, rounding to nearest even.
template <int kDropped>
HWY_INLINE Words round_off(Words bits) {
  const Words odd = hn::ShiftRight<kDropped>(bits) & word(1);
  return hn::ShiftRight<kDropped>(bits + word((1U << (kDropped - 1)) - 1) + odd);
}

struct Float32 {
  using Stored = float;
  static HWY_INLINE Floats load(const float* from) { return hn::LoadU(kFloats, from); }
  static HWY_INLINE void store(Floats values, float* to) { hn::StoreU(values, kFloats, to); }
};

struct Float64 {
  using Stored = double;
  static HWY_INLINE Floats load(const double* from) { return load_doubles(from); }
};

struct BFloat16 {
  using Stored = uint16_t;
  static HWY_INLINE Floats load(const uint16_t* from) {
    return from_bits(hn::ShiftLeft<16>(load_bits(from)));
  }
  static HWY_INLINE void store(Floats values, uint16_t* to) {
    const auto is_nan = hn::RebindMask(kWords, hn::IsNaN(values));
    store_bits(hn::IfThenElse(is_nan, word(0x7fc0), round_off<16>(bits_of(values))), to);
  }
};

/// A float with a narrower exponent than float32's, in integer arithmetic.
template <typename Bits, int kMantissa, int kBias, uint32_t kLargest>
struct SmallFloat {
  using Stored = Bits;
  static constexpr int kSignShift = 32 - 8 * sizeof(Bits);
  static constexpr int kDropped = 23 - kMantissa;
  static constexpr uint32_t kNan = 0x7fffffffU >> kSignShift;
  static constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;
  static constexpr float kLargestValue = std::bit_cast<float>((kLargest << kDropped) + kRebias);
  static constexpr float kLeastNormal = std::bit_cast<float>(kRebias + (1U << 23));
  /// A power of two whose last place is worth one subnormal step.
  static constexpr float kSubnormalBase = kLeastNormal * (1 << kDropped);

  static HWY_INLINE Floats load(const Bits* from) {
    const Words bits = load_bits(from);
    const Words magnitude = bits & word(kNan);
    const Floats normal = from_bits(hn::ShiftLeft<kDropped>(magnitude) + word(kRebias));
    const Floats base = splat(kSubnormalBase);
    const Floats subnormal = from_bits(bits_of(base) + magnitude) - base;
    // An exponent of all ones, under which the mantissa tells infinity from NaN.
    const Floats special = hn::Or(normal, splat(kInfinity));
    Floats value = hn::IfThenElse(normal < splat(kLeastNormal), subnormal, normal);
    value = hn::IfThenElse(normal > splat(kLargestValue), special, value);
    return hn::CopySignToAbs(value, from_bits(hn::ShiftLeft<kSignShift>(bits)));
  }

  static HWY_INLINE void store(Floats values, Bits* to) {
    const Floats magnitude = hn::Abs(saturate(values, kLargestValue));
    const Floats base = splat(kSubnormalBase);
    Words bits = hn::IfThenElse(hn::RebindMask(kWords, magnitude < splat(kLeastNormal)),
                                bits_of(magnitude + base) - bits_of(base),
                                round_off<kDropped>(bits_of(magnitude) - word(kRebias)));
    bits = hn::IfThenElse(hn::RebindMask(kWords, hn::IsNaN(values)), word(kNan), bits);
    store_bits(bits | hn::ShiftRight<kSignShift>(bits_of(values) & word(0x80000000U)), to);
  }
};

struct HardwareFloat16 {
  using Stored = uint16_t;
  static HWY_INLINE Floats load(const uint16_t* from) {
    const auto bits = hn::LoadU(SameLanes<uint16_t>(), from);
    return hn::PromoteTo(kFloats, hn::BitCast(SameLanes<hwy::float16_t>(), bits));
  }
  static HWY_INLINE void store(Floats values, uint16_t* to) {
    const auto halves = hn::DemoteTo(SameLanes<hwy::float16_t>(), saturate(values, 65504));
    hn::StoreU(hn::BitCast(SameLanes<uint16_t>(), halves), SameLanes<uint16_t>(), to);
  }
};

// Where Highway emulates float16, it truncates and knows no infinity.
using Float16 =
    std::conditional_t<kLanes >= 8, HardwareFloat16, SmallFloat<uint16_t, 10, 15, 0x7bff>>;
using Fp8E4m3 = SmallFloat<uint8_t, 3, 7, 0x7e>;
using Fp8E5m2 = SmallFloat<uint8_t, 2, 15, 0x7b>;

/// Calls `visit` with the format of a type.
template <typename Visitor>
HWY_INLINE void with_format(DType type, const Visitor& visit) {
  switch (type) {
    case DType::float32:
      return visit(Float32{});
    case DType::float16:
      return visit(Float16{});
    case DType::bfloat16:
      return visit(BFloat16{});
    case DType::fp8_e4m3:
      return visit(Fp8E4m3{});
    case DType::fp8_e5m2:
      return visit(Fp8E5m2{});
    default:
      reject("the CPU kernels do not compute with {}; use float32", name_of(type));
  }
}

/// Loads at most `count` elements, and zeros after them. With `store_some`, it lets the tail of a
/// loop go through the same arithmetic as the rest.
template <typename Format = Float32>
HWY_INLINE Floats load_some(const typename Format::Stored* from, int count) {
  if (HWY_LIKELY(count >= kLanes)) return Format::load(from);
  typename Format::Stored padded[kLanes] = {};
  // As bytes, since words of two bfloat16 may start at any element.
  std::memcpy(padded, reinterpret_cast<const std::byte*>(from), count * sizeof(*from));
  return Format::load(padded);
}

template <typename Format = Float32>
HWY_INLINE void store_some(Floats values, typename Format::Stored* to, int count) {
  if (HWY_LIKELY(count >= kLanes)) return Format::store(values, to);
  typename Format::Stored padded[kLanes];
  Format::store(values, padded);
  std::memcpy(to, padded, count * sizeof(*to));
}

/// Writes whole vectors, with zeros after the last element.
template <typename Format>
HWY_INLINE void widen(const void* from, int count, float* to) {
  const auto* stored = static_cast<const typename Format::Stored*>(from);
  for (int i = 0; i < count; i += kLanes) store(load_some<Format>(stored + i, count - i), to + i);
}

/// Stores `from / divisor`.
template <typename Format>
HWY_INLINE void narrow(const float* from, int count, float divisor, void* to) {
  auto* stored = static_cast<typename Format::Stored*>(to);
  for (int i = 0; i < count; i += kLanes) {
    store_some<Format>(load_some(from + i, count - i) / splat(divisor), stored + i, count - i);
  }
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
