#pragma once

// Quantised matmul of many rows on a chip without VNNI. There, readying codes costs about as much
// as multiplying them, so each block is readied once and all the rows sweep past it. The sums are
// those of quantized_tile.h, bit for bit.

#include "kernels/cpu/simd/quantized_tile.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {

/// The most rows in a sweep. Their sums stay in the first-level cache.
inline constexpr int kSweepRows = 96;

#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2

inline constexpr int kQuads = kGroup / 4;

/// A block's codes, ready to be multiplied by four inputs at a time.
template <typename Format>
class ReadyCodes;

/// Whole bytes cost two multiplying instructions for four products, one of them just to widen. In
/// 16 bits one is enough, by Winograd's inner product:
///
///     w0 x0 + w1 x1 = (w0 + x1) (w1 + x0) - w0 w1 - x0 x1
///
/// The last two terms are summed once for a block, and once for a group of activations.
template <>
class ReadyCodes<quantized::Int8> {
 public:
  struct Input : InputTerms {
    HWY_INLINE explicit Input(const InputGroup& from) : InputTerms(from) {
      const hn::FixedTag<int16_t, kGroup / 2> shorts;
      const auto pairs = hn::BitCast(shorts, hn::LoadU(kGroupBytes, from.codes));
      const auto low = hn::ShiftRight<8>(hn::ShiftLeft<8>(pairs));
      const auto high = hn::ShiftRight<8>(pairs);
      hn::StoreU(low, shorts, even);
      hn::StoreU(high, shorts, odd);
      int8_start -= group_dot(low, high);
    }

    int16_t even[kGroup / 2];
    int16_t odd[kGroup / 2];
  };

  HWY_INLINE void set(int quad, int vector, Ints codes) {
    const Ints even = codes & hn::Set(kInts, 0x00ff00ff);
    const Ints odd = hn::ShiftRight<8>(codes) & hn::Set(kInts, 0x00ff00ff);
    even_[quad][vector] = even;
    odd_[quad][vector] = odd;
    starts_[vector] =
        (quad == 0 ? hn::Zero(kInts) : starts_[vector]) - Ints{short_products(even.raw, odd.raw)};
  }

  template <int kRows>
  HWY_INLINE void add(int quad, const Input* in, Ints (&dots)[kRows][kPanelVectors]) const {
    const ReadyCodes* self = this;
    LOCKSTEP_UNROLL
    for (int row = 0; row < kRows; ++row) {
      // Reading the codes again is quicker than keeping them in registers.
      forget_origin(self);
      LOCKSTEP_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        if (quad == 0) dots[row][v] = self->starts_[v] + hn::Set(kInts, in[row].int8_start);
        const Ints first = add_shorts(self->even_[quad][v], splat_word(in[row].odd, quad));
        const Ints second = add_shorts(self->odd_[quad][v], splat_word(in[row].even, quad));
        dots[row][v] = in_order(dots[row][v] + Ints{short_products(first.raw, second.raw)});
      }
    }
  }

  static HWY_INLINE Ints total(Ints dots) { return dots; }

 private:
  Ints even_[kQuads][kPanelVectors];
  Ints odd_[kQuads][kPanelVectors];
  Ints starts_[kPanelVectors];
};

template <>
class ReadyCodes<quantized::Int4> {
 public:
  using Input = InputGroup;
  using Dot = PlainDot<quantized::Int4>;

  HWY_INLINE void set(int quad, int vector, Ints codes) { codes_[quad][vector] = codes; }

  template <int kRows>
  HWY_INLINE void add(int quad, const Input* in, Ints (&dots)[kRows][kPanelVectors]) const {
    LOCKSTEP_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      const Ints codes = in_order(codes_[quad][v]);
      LOCKSTEP_UNROLL
      for (int row = 0; row < kRows; ++row) {
        dots[row][v] = Dot::add(quad == 0 ? hn::Zero(kInts) : dots[row][v], codes, in[row], quad);
      }
    }
  }

  static HWY_INLINE Ints total(Ints dots) { return Dot::total(dots); }

 private:
  Ints codes_[kQuads][kPanelVectors];
};

template <typename Format>
class ReadyBlock {
 public:
  using Codes = ReadyCodes<Format>;

  HWY_INLINE ReadyBlock(const quantized::Layout& layout, const QuantizedBlock& block) {
    LOCKSTEP_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      headers_[v] = Headers<Format>(layout, block, v * kLanes);
      LOCKSTEP_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) {
        codes_.set(quad, v, codes_of<Format>(block.words() + v * kLanes, 4 * quad));
      }
    }
  }

  template <int kRows>
  HWY_INLINE void add_products(const typename Codes::Input* in, float* sums) const {
    Ints dots[kRows][kPanelVectors];
    LOCKSTEP_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) codes_.add(quad, in, dots);
    LOCKSTEP_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      Ints totals[kRows];
      LOCKSTEP_UNROLL
      for (int row = 0; row < kRows; ++row) totals[row] = Codes::total(dots[row][v]);
      headers_[v].add(totals, in, sums + v * kLanes);
    }
  }

 private:
  Codes codes_;
  Headers<Format> headers_[kPanelVectors];
};

template <typename Format>
void sweep_quantized_tile(const QuantizedTileArgs& given) {
  const QuantizedTileArgs args = given;
  const auto* in = static_cast<const typename ReadyCodes<Format>::Input*>(args.in);
  for_each_group(args, args.rows * kPanel, [&](int group, const quantized::BlockCursor& at) {
    prefetch_share(args, group);
    const ReadyBlock<Format> ready(args.layout, {args.panel, at});
    const ReadyBlock<Format>* block = &ready;
    float* sums = args.sums;
    for (int pair = 0; pair < args.rows / 2; ++pair, in += 2, sums += 2 * kPanel) {
      forget_origin(block);
      forget_origin(in);
      block->template add_products<2>(in, sums);
    }
    if (args.rows % 2 == 1) block->template add_products<1>(in++, sums);
  });
}

template <typename Format>
inline constexpr QuantizedMethod kSweep = [] {
  using Input = typename ReadyCodes<Format>::Input;
  QuantizedMethod method{kSweepRows, sizeof(Input), convert_inputs<Input>};
  for (auto& kernels : method.kernels) kernels = {sweep_quantized_tile<Format>, nullptr};
  return method;
}();

#else

template <typename Format>
inline constexpr QuantizedMethod kSweep = kTiles<Format, PlainDot<Format>>;

#endif

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
