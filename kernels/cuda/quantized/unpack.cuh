#pragma once

// Turns a block's codes into pairs of 16-bit numbers. Lane 4 g + t of a warp takes inputs 8 t to
// 8 t + 7 of the panel's rows 4 g to 4 g + 3.
//
// Only the width of the codes is known when this is compiled. The rest of a form is the same for a
// whole warp, so its branches cost little, and the kernels stay few.

#include "kernels/cuda/quantized/weight.cuh"
#include "kernels/cuda/reduce.cuh"

namespace lockstep::cuda {

/// Calls `visit` with the `Format` for codes of that width.
template <typename Visitor>
void with_code_width(Quantization codes, Visitor visit) {
  if (quantized::code_bits(codes) == 8) return visit(quantized::Codes<8>{});
  visit(quantized::Codes<4>{});
}

/// `Layout::span_of`, which seldom needs to divide. Past the last block, the count is at most 0.
__device__ __forceinline__ Range span_of(const quantized::Layout& layout, int block) {
  if (!layout.is_full()) return layout.span_of(block);
  return {block * quantized::kGroup, block < layout.blocks ? quantized::kGroup : 0};
}

/// The 16-bit numbers of a lane: [row][pair of inputs].
using LanePairs = uint32_t[4][4];

template <typename T, typename Format>
class Unpacker {
 public:
  static constexpr int kLaneWords = Format::kWords / 4;
  /// A word of each of the lane's rows.
  using Words = Vector<uint32_t, 4>;

  __device__ explicit Unpacker(const quantized::Layout& layout) : layout_(layout) {}

  /// Where in a block's codes one of this lane's `Words` is.
  __device__ static int offset_of(int word) {
    return ((lane_index() % 4 * kLaneWords + word) * quantized::kPanel + lane_index() / 4 * 4) * 4;
  }

  /// Whether the codes are `Fp8Rows`. Their scales for a panel's group then read as its header.
  __device__ bool is_in_rows() const { return kBytes && layout_.fp8_rows > 0; }

  /// The lane's codes from such rows, which are `pitch` bytes apart.
  __device__ __forceinline__ static void read_rows(const std::byte* first, int pitch,
                                                   Words (&words)[kLaneWords]) {
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const auto own = *reinterpret_cast<const Vector<uint32_t, kLaneWords>*>(first + row * pitch);
#pragma unroll
      for (int word = 0; word < kLaneWords; ++word) words[word].at[row] = own.at[word];
    }
  }

  /// For the blocks from here to the next header.
  __device__ __forceinline__ void read_header(const std::byte* header) {
    const ScaleType type = layout_.form.scales;
    const int quad = lane_index() / 4;
    const int index = quad + (has_halves() ? lane_index() % 4 / 2 * (quantized::kPanel / 4) : 0);
    zeros_ = kBytes ? 0x80808080 : 0x20202020;
    if (type == ScaleType::float32) {
      scales_ = reinterpret_cast<const Vector<float, 4>*>(header)[index];
    } else if (type == ScaleType::e8m0 || type == ScaleType::e4m3) {
      const uint32_t bytes = reinterpret_cast<const uint32_t*>(header)[index];
      if (type == ScaleType::e8m0) {
        set_scales([&](int row) { return e8m0_value(bytes >> 8 * row & 0xff); });
      } else {
        set_scales([&](int row) { return e4m3_value(bytes >> 8 * row); });
      }
    } else {
      read_shorts(reinterpret_cast<const Vector<uint32_t, 2>*>(header)[index]);
    }
    if (!layout_.form.zeros) return;
    zeros_ = reinterpret_cast<const uint32_t*>(header + layout_.scale_bytes)[quad];
    if (!kBytes) zeros_ <<= 2;
  }

  /// Whether `unpack` gives `code - zero`, which T holds exactly, and leaves `scale` to the caller.
  /// Otherwise it gives the weights, rounded once. Neither has a row's own scale in it.
  __device__ bool leaves_scales() const { return layout_.form.is_stored() && !has_halves(); }
  __device__ float scale(int row) const { return scales_.at[row]; }

  __device__ __forceinline__ void unpack(const Words (&words)[kLaneWords], LanePairs& pairs) const {
    if constexpr (kBytes) {
      if (layout_.form.codes == Quantization::fp8) return widen_fp8(words, pairs);
      widen_int8(words, pairs);
    } else {
      if (layout_.form.codes == Quantization::fp4) {
        widen_fp4(words[0], pairs);
      } else {
        widen_int4(words[0], pairs);
      }
      if (leaves_scales()) return;
      const ScaleType type = layout_.form.scales;
      if (type != ScaleType::own && type != ScaleType::e4m3) return scale_pairs(scales_, pairs);
      // T holds these scales exactly.
      for_each_pair([&](int row, int i) {
        pairs[row][i] = times(pairs[row][i], pack_pair<T>(scale(row), scale(row)));
      });
    }
  }

  /// Multiplies in float32, and rounds to T.
  __device__ __forceinline__ static void scale_pairs(const Vector<float, 4>& scales,
                                                     LanePairs& pairs) {
    for_each_pair([&](int row, int i) {
      const auto pair = same_bits<Pair>(pairs[row][i]);
      pairs[row][i] = pack_pair<T>(static_cast<float>(pair.x) * scales.at[row],
                                   static_cast<float>(pair.y) * scales.at[row]);
    });
  }

 private:
  static constexpr bool kBytes = Format::kBits == 8;
  static constexpr bool kHalf = std::is_same_v<T, __half>;
  using Pair = std::conditional_t<kHalf, __half2, __nv_bfloat162>;

  __device__ bool has_halves() const { return !kBytes && layout_.halves > 1; }

  template <typename Visitor>
  __device__ __forceinline__ static void for_each_pair(Visitor visit) {
#pragma unroll
    for (int i = 0; i < 16; ++i) visit(i / 4, i % 4);
  }

  template <typename Scale>
  __device__ __forceinline__ void set_scales(Scale of_row) {
#pragma unroll
    for (int row = 0; row < 4; ++row) scales_.at[row] = of_row(row);
  }

  __device__ __forceinline__ void read_shorts(const Vector<uint32_t, 2>& words) {
    const auto bits = [&](int row) { return words.at[row / 2] >> row % 2 * 16 & 0xffff; };
    if (layout_.form.scales == ScaleType::float16) {
      set_scales([&](int row) {
        return static_cast<float>(same_bits<__half>(static_cast<uint16_t>(bits(row))));
      });
    } else if (kBytes || layout_.form.is_stored()) {
      set_scales([&](int row) { return __uint_as_float(bits(row) << 16); });
    } else {
      set_scales([&](int row) { return quantized::Int4::scale_of(bits(row)); });
      zeros_ =
          __byte_perm(words.at[0], words.at[1], 0x6420) & quantized::Int4::kZeroMask * 0x01010101;
    }
  }

  __device__ static uint32_t times(uint32_t a, uint32_t b) {
    return same_bits<uint32_t>(__hmul2(same_bits<Pair>(a), same_bits<Pair>(b)));
  }

  __device__ __forceinline__ static void widen_fp8(const Words (&words)[2], LanePairs& pairs) {
    const Fp8Widener<T> widen(DType::fp8_e4m3);
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const auto wide = same_bits<Words>(widen(words[0].at[row], words[1].at[row]));
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[row][i] = wide.at[i];
    }
  }

  __device__ __forceinline__ void widen_int8(const Words (&words)[2], LanePairs& pairs) const {
    // A byte in the low bits of 2^23 reads as 2^23 + byte. An `own` scale has 8 bits and its zero
    // is 128, so `offset` is exact.
    const auto raised = [](uint32_t word, int byte) {
      return __uint_as_float(__byte_perm(word, 0x4b000000, 0x7440 + byte));
    };
    for_each_pair([&](int row, int i) {
      const float factor = leaves_scales() ? 1 : scale(row);
      const float offset = -raised(zeros_, row) * factor;
      const uint32_t word = words[i / 2].at[row];
      pairs[row][i] = pack_pair<T>(fmaf(raised(word, i % 2 * 2), factor, offset),
                                   fmaf(raised(word, i % 2 * 2 + 1), factor, offset));
    });
  }

  __device__ __forceinline__ void widen_int4(const Words& words, LanePairs& pairs) const {
    // Twice the power of two whose last place is worth a quarter.
    constexpr uint32_t kBases = kHalf ? 0x5c005c00 : 0x42004200;
    for_each_pair([&](int row, int i) {
      const auto zero = same_bits<Pair>(__byte_perm(zeros_, kBases, 0x5050 + 0x101 * row));
      const uint32_t quarters = (i < 2 ? words.at[row] << 2 : words.at[row] >> 2) & 0x3c3c3c3c;
      const auto code =
          same_bits<Pair>(__byte_perm(quarters, kBases, i % 2 == 0 ? 0x5150 : 0x5352));
      pairs[row][i] = same_bits<uint32_t>(__hsub2(code, zero));
    });
  }

  /// Moves the codes of a pair of inputs so that they start at this bit of each half of a word.
  __device__ static uint32_t pair_at(uint32_t word, int pair, int bit) {
    const uint32_t codes = __byte_perm(word, 0, 0x3120);
    const int shift = bit - (pair % 2 * 8 + pair / 2 * 4);
    return shift >= 0 ? codes << shift : codes >> -shift;
  }

  /// As `Fp8Widener` does.
  __device__ __forceinline__ static void widen_fp4(const Words& words, LanePairs& pairs) {
    constexpr int kMantissaBit = kHalf ? 9 : 6;
    constexpr uint32_t kFactors = kHalf ? 0x74007400 : 0x7e807e80;  // 2^14 or 2^126
    for_each_pair([&](int row, int i) {
      const uint32_t signs = pair_at(words.at[row], i, 12) & 0x80008000;
      const uint32_t sizes = pair_at(words.at[row], i, kMantissaBit) & 0x70007U << kMantissaBit;
      pairs[row][i] = times(signs | sizes, kFactors);
    });
  }

  const quantized::Layout& layout_;
  Vector<float, 4> scales_ = {};
  uint32_t zeros_ = 0;  ///< A byte for each row. Those of 4-bit codes count quarters.
};

/// The scales of the lane's four rows, or ones if the form has none or there is no such panel.
__device__ __forceinline__ Vector<float, 4> row_scales_of(const quantized::Layout& layout,
                                                          const std::byte* matrix, int panel) {
  if (layout.lead_bytes == 0 || layout.blocks == 0 || panel >= layout.panels) return {{1, 1, 1, 1}};
  const std::byte* lead = matrix + panel * layout.panel_bytes;
  return reinterpret_cast<const Vector<float, 4>*>(lead)[lane_index() / 4];
}

}  // namespace lockstep::cuda
