#pragma once

// The inner loop of quantised matmul. A group's products add up exactly, in integers, and each
// output is one chain of multiply-adds over its groups, whatever the tile that holds it.

#include <new>
#include <utility>

#include "kernels/cpu/simd/byte_dot.h"
#include "kernels/cpu/simd/grid.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {

inline constexpr int kQuantizedRows = kLanes == 16 ? 8 : kLanes == 8 ? 4 : 2;

/// A tile of few rows waits on memory, which serves several streams faster than one.
constexpr int quantized_streams(int rows) {
  if (kLanes < 8) return 1;
  return 4 * rows <= kQuantizedRows ? 4 : 2 * rows <= kQuantizedRows ? 2 : 1;
}

/// How far ahead each of several streams is read. See `ReadTuning`.
struct StreamLeads {
  HWY_INLINE void prefetch_after(const void* line) const {
    prefetch(static_cast<const std::byte*>(line) + near_bytes);
    if (kLanes == 16 && far_bytes > 0)
      prefetch_far(static_cast<const std::byte*>(line) + far_bytes);
  }

  size_t near_bytes = 0;
  size_t far_bytes = 0;
};

struct QuantizedTileArgs {
  quantized::Layout layout;
  const void* in = nullptr;  ///< Input groups, [groups, rows].
  int rows = 0;
  const std::byte* panel = nullptr;
  int panels = 1;
  size_t panel_pitch = 0;  ///< Between panels that are read side by side.
  // Both are [panels, rows, kPanel]. With `totals`, each unit's sums are moved there.
  float* sums = nullptr;
  double* totals = nullptr;
  /// With each block of a lone panel, the next `ahead_step` bytes from here are prefetched.
  const std::byte* ahead = nullptr;
  size_t ahead_step = 0;
  StreamLeads leads;
};

/// The codes of four inputs, from `input` on, for a vector of a block's rows.
template <typename Format>
HWY_INLINE Ints codes_of(const int32_t* words, int input) {
  Ints codes = hn::LoadU(kInts, words + Format::word_of(input) * kPanel);
  if (Format::shift_of(input) > 0) codes = hn::ShiftRight<4>(codes);
  if (Format::kBits == 4) codes = codes & hn::Set(kInts, 0x0f0f0f0f);
  if constexpr (std::is_same_v<Format, Fp4>) {
    alignas(16) static constexpr uint8_t kIntegers[] = {12, 13, 14, 15, 16, 18, 20, 24,
                                                        12, 11, 10, 9,  8,  6,  4,  0};
#if HWY_TARGET == HWY_SCALAR
    int32_t word = 0;
    for (int shift = 0; shift < 32; shift += 8) word |= kIntegers[codes.raw >> shift & 15] << shift;
    return hn::Set(kInts, word);
#else
    const hn::ScalableTag<uint8_t> bytes;
    return hn::BitCast(
        kInts, hn::TableLookupBytes(hn::LoadDup128(bytes, kIntegers), hn::BitCast(bytes, codes)));
#endif
  }
  return codes;
}

/// The scales and zeros of a vector of a block's rows.
template <typename Format>
class Headers {
 public:
  Headers() = default;

  HWY_INLINE Headers(const quantized::Layout& layout, const QuantizedBlock& block, int column,
                     int part = 0)
      : has_zeros_(layout.form.zeros), part_(part) {
    constexpr bool kFp4 = std::is_same_v<Format, Fp4>;
    const Scaling scaling(layout, block, column, part * (layout.halves - 1));
    scales_ = kFp4 ? scaling.scales * splat(0.5F) : scaling.scales;
    zeros_ = kFp4 ? splat(4 * Fp4::kZero) : hn::ConvertTo(kFloats, scaling.quarters);
  }

  /// Scales the dot products with each row's group, and adds them to its sums.
  template <int kRows, typename Input>
  HWY_INLINE void add(const Ints (&dots)[kRows], const Input* in, float* sums) const {
    const auto add_rows = [&](bool takes_off, Floats zeros) LOCKSTEP_INLINE_LAMBDA {
      LOCKSTEP_UNROLL
      for (int row = 0; row < kRows; ++row) {
        Floats dot = hn::ConvertTo(kFloats, dots[row]);
        if (takes_off) dot = hn::NegMulAdd(zeros, splat(quarter_sum(in[row])), dot);
        float* to = sums + row * kPanel;
        store(hn::MulAdd(dot, scales_ * splat(in[row].scale), load(to)), to);
      }
    };
    if (Format::kBits == 4) return add_rows(true, zeros_);
    // The usual zero of 8-bit codes is off the dot products already.
    has_zeros_ ? add_rows(true, zeros_ - splat(4 * quantized::Int8::kZero))
               : add_rows(false, zeros_);
  }

 private:
  HWY_INLINE float quarter_sum(const InputTerms& in) const {
    if (kParts<Format> == 1) return in.quarter_sum;
    return part_ == 0 ? in.first_half_quarter_sum : in.quarter_sum - in.first_half_quarter_sum;
  }

  Floats scales_;
  Floats zeros_;  ///< In quarters.
  bool has_zeros_;
  int part_;
};

/// Adds the products of one part of a group to `kVectors` of each row's sums, from `column` on.
template <typename Format, typename Dot, int kRows, int kVectors, bool kStreams>
HWY_INLINE void add_part(const quantized::Layout& layout, const QuantizedBlock& block, int part,
                         int column, const typename Dot::Input* in, float* sums,
                         StreamLeads leads) {
  constexpr int kInputs = kGroup / kParts<Format>;
  if (kStreams && part == 0) {
    leads.prefetch_after(block.header);
    if (layout.header_bytes > kCacheLine) leads.prefetch_after(block.header + kCacheLine);
  }
  Ints dots[kRows][kVectors];
  LOCKSTEP_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    dots[i / kVectors][i % kVectors] =
        hn::Set(kInts, Format::kBits == 8 ? in[i / kVectors].int8_start : 0);
  }
  LOCKSTEP_UNROLL
  for (int step = 0; step < kInputs; step += 4) {
    const int input = part * kInputs + step;
    LOCKSTEP_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int32_t* words = block.words() + column + v * kLanes;
      // A line at a time, between the products: a burst of prefetches would stall them.
      if (kStreams && Format::shift_of(input) == 0 && v * sizeof(Ints) % kCacheLine == 0) {
        leads.prefetch_after(words + Format::word_of(input) * kPanel);
      }
      const Ints codes = codes_of<Format>(words, input);
      LOCKSTEP_UNROLL
      for (int row = 0; row < kRows; ++row) {
        dots[row][v] = Dot::add(dots[row][v], codes, in[row], input / 4);
      }
    }
  }
  LOCKSTEP_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    Ints totals[kRows];
    LOCKSTEP_UNROLL
    for (int row = 0; row < kRows; ++row) totals[row] = Dot::total(dots[row][v]);
    Headers<Format>(layout, block, column + v * kLanes, part)
        .add(totals, in, sums + column + v * kLanes);
  }
}

/// Calls `add_group(group, cursor)` for each, and moves the `count` sums to their totals after each
/// unit.
template <typename Adder>
HWY_INLINE void for_each_group(const QuantizedTileArgs& args, int count, const Adder& add_group) {
  const quantized::Layout& layout = args.layout;
  quantized::BlockCursor at(layout);
  for (int group = 0, unit_end = layout.unit_blocks; group < layout.blocks; at.advance(layout)) {
    add_group(group++, at);
    if (args.totals == nullptr || (group < unit_end && group < layout.blocks)) continue;
    unit_end += layout.unit_blocks;
    move_to_grid(args.sums, count, args.totals);
  }
}

HWY_INLINE void prefetch_share(const QuantizedTileArgs& args, int group) {
  const std::byte* ahead = args.ahead + group * args.ahead_step;
  for (size_t at = 0; at < args.ahead_step; at += kCacheLine) prefetch(ahead + at);
}

/// The float sums stay in the first-level cache, which leaves the registers to the integer ones.
template <typename Format, typename Dot, int kRows, bool kStreams>
void multiply_quantized_tile(const QuantizedTileArgs& given) {
  const QuantizedTileArgs args = given;
  // Streams must be read in address order.
  constexpr int kVectors = kStreams ? kPanelVectors : 2;
  const int panels = kStreams ? args.panels : 1;
  for_each_group(args, panels * kRows * kPanel, [&](int group, auto at) LOCKSTEP_INLINE_LAMBDA {
    if (!kStreams) prefetch_share(args, group);
    const auto* in = static_cast<const typename Dot::Input*>(args.in) + group * kRows;
    for (int panel = 0; panel < panels; ++panel) {
      QuantizedBlock block(args.panel + panel * args.panel_pitch, at);
#pragma GCC unroll 1
      for (int column = 0; column < kPanel; column += kVectors * kLanes) {
        forget_origin(in);
        forget_origin(block.codes);
        LOCKSTEP_UNROLL
        for (int part = 0; part < kParts<Format>; ++part) {
          add_part<Format, Dot, kRows, kVectors, kStreams>(
              args.layout, block, part, column, in, args.sums + panel * kRows * kPanel, args.leads);
        }
      }
    }
  });
}

using QuantizedKernel = void (*)(const QuantizedTileArgs&);

/// A way to multiply, with the form in which it takes a group of activations.
struct QuantizedMethod {
  int most_rows = 0;
  size_t input_bytes = 0;
  /// Writes `count` groups in that form, `pitch` bytes apart.
  void (*convert)(const InputGroup* from, int count, std::byte* to, size_t pitch) = nullptr;
  /// For each row count from 1, the kernels of a lone panel and of streams. The last row count
  /// stands for all higher ones.
  std::array<std::array<QuantizedKernel, 2>, kQuantizedRows> kernels = {};
};

template <typename Input>
void convert_inputs(const InputGroup* from, int count, std::byte* to, size_t pitch) {
  for (int i = 0; i < count; ++i) new (to + i * pitch) Input(from[i]);
}

template <typename Format, typename Dot>
inline constexpr QuantizedMethod kTiles = []<int... kRow>(std::integer_sequence<int, kRow...>) {
  return QuantizedMethod{
      kQuantizedRows,
      sizeof(typename Dot::Input),
      convert_inputs<typename Dot::Input>,
      {{{multiply_quantized_tile<Format, Dot, kRow + 1, false>,
         multiply_quantized_tile<Format, Dot, kRow + 1, (quantized_streams(kRow + 1) > 1)>}...}}};
}(std::make_integer_sequence<int, kQuantizedRows>());

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
