#pragma once

// The inner loop of quantised matmul. A group's products add up exactly, in integers, and each
// output is one chain of multiply-adds over its groups, whatever the tile that holds it.

#include <new>
#include <utility>

#include "kernels/cpu/simd/byte_dot.h"
#include "kernels/cpu/simd/grid.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {

using quantized::kPanel;

inline constexpr int kPanelVectors = kPanel / kLanes;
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
  const void* in = nullptr;  ///< Input groups, [groups, rows].
  int rows = 0;
  const std::byte* panel = nullptr;
  int panels = 1;
  size_t panel_pitch = 0;  ///< Between panels that are read side by side.
  int groups = 0;
  int unit_groups = 0;
  // Both are [panels, rows, kPanel]. With `totals`, each unit's sums are moved there.
  float* sums = nullptr;
  double* totals = nullptr;
  /// With each block of a lone panel, the next `ahead_step` bytes from here are prefetched.
  const std::byte* ahead = nullptr;
  size_t ahead_step = 0;
  StreamLeads leads;
};

HWY_INLINE const int32_t* words_of(const std::byte* block) {
  return reinterpret_cast<const int32_t*>(block + quantized::kHeaderBytes);
}

/// The codes of four inputs, from `input` on, for a vector of a block's rows.
template <typename Format>
HWY_INLINE Ints codes_of(const int32_t* words, int input) {
  Ints codes = hn::LoadU(kInts, words + Format::word_of(input) * kPanel);
  if (Format::shift_of(input) > 0) codes = hn::ShiftRight<4>(codes);
  return Format::kBits == 4 ? codes & hn::Set(kInts, 0x0f0f0f0f) : codes;
}

struct InputScale {
  Floats scale;
  Floats quarter;
};

HWY_INLINE InputScale input_scale(const InputTerms& in) {
  return {splat(in.scale), splat(in.int4_quarter)};
}

/// The scales and zeros of a vector of a block's rows.
template <typename Format>
class Headers {
 public:
  Headers() = default;

  HWY_INLINE Headers(const std::byte* block, int column) {
    const Words headers = load_bits(reinterpret_cast<const uint16_t*>(block) + column);
    if constexpr (Format::kBits == 8) {
      scales_ = from_bits(hn::ShiftLeft<16>(headers));
      zeros_ = splat(0);
    } else {
      const Words low = hn::ShiftLeft<Format::kScaleShift>(headers & word(Format::kScaleMask));
      scales_ = from_bits(low | word(Format::kHighExponent)) * splat(Format::kScaleFactor);
      zeros_ = hn::ConvertTo(kFloats, hn::BitCast(kInts, headers & word(Format::kZeroMask)));
    }
  }

  /// Scales the dot products with one row's group, and adds them to its sums.
  HWY_INLINE void add(Ints dots, const InputScale& in, float* sums) const {
    Floats dot = hn::ConvertTo(kFloats, dots);
    if (Format::kBits == 4) dot = hn::NegMulAdd(zeros_, in.quarter, dot);
    store(hn::MulAdd(dot, scales_ * in.scale, load(sums)), sums);
  }

 private:
  Floats scales_;
  Floats zeros_;  ///< In quarters. Int8's is already off its dot products.
};

/// Adds one group's products to `kVectors` of each row's sums, from `column` on.
template <typename Format, typename Dot, int kRows, int kVectors, bool kStreams>
HWY_INLINE void add_block(const std::byte* block, int column, const typename Dot::Input* in,
                          float* sums, StreamLeads leads) {
  if (kStreams) leads.prefetch_after(block);
  Ints dots[kRows][kVectors];
  LOCKSTEP_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    dots[i / kVectors][i % kVectors] =
        hn::Set(kInts, Format::kBits == 8 ? in[i / kVectors].int8_start : 0);
  }
  LOCKSTEP_UNROLL
  for (int input = 0; input < kGroup; input += 4) {
    LOCKSTEP_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int32_t* words = words_of(block) + column + v * kLanes;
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
    const Headers<Format> headers(block, column + v * kLanes);
    LOCKSTEP_UNROLL
    for (int row = 0; row < kRows; ++row) {
      headers.add(Dot::total(dots[row][v]), input_scale(in[row]),
                  sums + row * kPanel + column + v * kLanes);
    }
  }
}

/// Calls `add_group(group)` for each, and moves the `count` sums to their totals after each unit.
template <typename Adder>
HWY_INLINE void for_each_group(const QuantizedTileArgs& args, int count, const Adder& add_group) {
  for (int group = 0, unit_end = args.unit_groups; group < args.groups;) {
    add_group(group++);
    if (args.totals == nullptr || (group < unit_end && group < args.groups)) continue;
    unit_end += args.unit_groups;
    for (int i = 0; i < count; i += kLanes) {
      add_on_grid(load(args.sums + i), args.totals + i);
      store(splat(0), args.sums + i);
    }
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
  for_each_group(args, panels * kRows * kPanel, [&](int group) LOCKSTEP_INLINE_LAMBDA {
    if (!kStreams) prefetch_share(args, group);
    const auto* in = static_cast<const typename Dot::Input*>(args.in) + group * kRows;
    const std::byte* block = args.panel + group * Format::kBlockBytes;
    for (int panel = 0; panel < panels; ++panel, block += args.panel_pitch) {
#pragma GCC unroll 1
      for (int column = 0; column < kPanel; column += kVectors * kLanes) {
        forget_origin(in);
        forget_origin(block);
        add_block<Format, Dot, kRows, kVectors, kStreams>(
            block, column, in, args.sums + panel * kRows * kPanel, args.leads);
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
