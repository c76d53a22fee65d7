#pragma once

// How every back end holds quantised weights.
//
// A row is cut into groups of inputs, and a weight is `scale * (code - zero)` with its group's
// 16-bit header giving the scale and the zero. The same group of `kPanel` rows makes a block:
//
//     uint16_t headers[kPanel];
//     uint32_t words[8 or 4][kPanel];
//
// So a vector of words holds the same inputs of neighbouring rows. In int8, byte b of word w is the
// code of input 4 w + b. In int4, its low half is that of 8 w + b, and its high half of 8 w + 4 +
// b. A matrix is [panels, groups] blocks. Short groups and panels are padded.

#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/arithmetic.h"
#include "core/range.h"
#include "kernels/backend.h"

namespace lockstep::quantized {

inline constexpr int kGroup = 32;
inline constexpr int kPanel = 32;
inline constexpr int kHeaderBytes = kPanel * sizeof(uint16_t);

template <int kCodeBits>
struct Codes {
  static constexpr int kBits = kCodeBits;
  static constexpr int kWords = kGroup * kBits / 32;
  static constexpr int kBlockBytes = kHeaderBytes + kWords * kPanel * sizeof(uint32_t);

  static constexpr int word_of(int input) { return input * kBits / 32; }
  static constexpr int shift_of(int input) { return input % 4 * 8 + input / 4 * kBits % 8; }
};

/// The header is the scale, as bfloat16.
struct Int8 : Codes<8> {
  static constexpr int kZero = 128;

  static constexpr float scale_of(uint32_t header) { return std::bit_cast<float>(header << 16); }
  static constexpr float zero_of(uint32_t /*header*/) { return kZero; }
};

/// From the top, the header has the scale's exponent (5 bits, from 2^-19, and all ones for NaN),
/// its mantissa (5 bits), and the zero in quarters (6 bits). Both 16-bit types hold every such
/// scale.
struct Int4 : Codes<4> {
  static constexpr uint32_t kZeroMask = 0x3f;
  static constexpr uint32_t kScaleMask = 0xffc0;
  /// Moves the scale's bits to their place in a float32, below `kHighExponent`.
  static constexpr int kScaleShift = 12;
  static constexpr uint32_t kHighExponent = 0x70000000;
  static constexpr float kScaleFactor = 0x1p-116F;

  static constexpr float scale_of(uint32_t header) {
    return std::bit_cast<float>((header & kScaleMask) << kScaleShift | kHighExponent) *
           kScaleFactor;
  }
  static constexpr float zero_of(uint32_t header) {
    return static_cast<float>(static_cast<int32_t>(header & kZeroMask)) / 4;
  }
};

/// Calls `visit` with the format of a type, which is not `none`.
template <typename Visitor>
auto with_format(Quantization type, const Visitor& visit) {
  return type == Quantization::int8 ? visit(Int8{}) : visit(Int4{});
}

/// Where a matrix's groups fall. They start afresh in each unit, so that they are the same
/// whichever units a rank holds.
struct Layout {
  constexpr explicit Layout(const MatrixSource& source)
      : type(source.quantization),
        outputs(source.outputs),
        inputs(source.inputs),
        unit(source.unit > 0 ? source.unit : inputs + 1),
        unit_groups(ceil_div(unit, kGroup)),
        groups(inputs / unit * unit_groups + ceil_div(inputs % unit, kGroup)),
        panels(ceil_div(outputs, kPanel)),
        block_bytes(type == Quantization::int8 ? Int8::kBlockBytes : Int4::kBlockBytes) {}

  constexpr size_t panel_bytes() const { return static_cast<size_t>(groups) * block_bytes; }
  constexpr size_t bytes() const { return panels * panel_bytes(); }

  /// The inputs of one group.
  constexpr Range span_of(int group) const {
    const int within = group % unit_groups * kGroup;
    const int first = group / unit_groups * unit + within;
    const int left = unit - within < inputs - first ? unit - within : inputs - first;
    return {first, left < kGroup ? left : kGroup};
  }

  Quantization type;
  int outputs;
  int inputs;
  int unit;
  int unit_groups;  ///< In a whole unit.
  int groups;
  int panels;
  int block_bytes;
};

/// One weight of a block.
template <typename Format>
constexpr float weight_of(const std::byte* block, int row, int input) {
  const uint32_t header = reinterpret_cast<const uint16_t*>(block)[row];
  const auto* words = reinterpret_cast<const uint32_t*>(block + kHeaderBytes);
  const uint32_t word = words[Format::word_of(input) * kPanel + row];
  const uint32_t code = word >> Format::shift_of(input) & ((1U << Format::kBits) - 1);
  return Format::scale_of(header) * (static_cast<float>(code) - Format::zero_of(header));
}

struct Weights final : Matrix {
  explicit Weights(const MatrixSource& source) : layout(source) {}

  std::byte* panel(int index) const { return data.get() + index * layout.panel_bytes(); }

  Layout layout;
  std::shared_ptr<std::byte> data;  ///< In the back end's device memory.
};

/// Null if the matrix is not quantised.
inline const Weights* weights_of(const Matrix* matrix) {
  return dynamic_cast<const Weights*>(matrix);
}

}  // namespace lockstep::quantized
