#pragma once

// How every back end holds quantised weights.
//
// A row is cut into spans of up to `kGroup` inputs, and one span of `kPanel` rows makes a block:
//
//     uint32_t words[8 or 4][kPanel];
//
// So a vector of words holds the same inputs of neighbouring rows. With 8-bit codes, byte b of word
// w is the code of input 4 w + b. With 4-bit ones, its low half is that of 8 w + b, and its high
// half of 8 w + 4 + b. Short spans and panels are padded. A panel is its row scales, if it has any,
// and then its blocks, with a header before each run of them that shares its scales:
//
//     Scale scales[1 or 2][kPanel];
//     uint8_t zeros[kPanel];  // If the form has them.
//
// With `ScaleType::own`, every block has a header, of 16 bits a row.

#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <numeric>

#include "core/arithmetic.h"
#include "core/range.h"
#include "kernels/backend.h"

namespace lockstep::quantized {

inline constexpr int kGroup = 32;
inline constexpr int kPanel = 32;
inline constexpr int kHeaderBytes = kPanel * sizeof(uint16_t);

constexpr int code_bits(Quantization codes) {
  return codes == Quantization::int4 || codes == Quantization::fp4 ? 4 : 8;
}

constexpr int bytes_of(ScaleType type) {
  if (type == ScaleType::e8m0 || type == ScaleType::e4m3) return 1;
  return type == ScaleType::float32 ? 4 : 2;
}

template <int kCodeBits>
struct Codes {
  static constexpr int kBits = kCodeBits;
  static constexpr int kWords = kGroup * kBits / 32;
  static constexpr int kBlockBytes = kHeaderBytes + kWords * kPanel * sizeof(uint32_t);

  static constexpr int word_of(int input) { return input * kBits / 32; }
  static constexpr int shift_of(int input) { return input % 4 * 8 + input / 4 * kBits % 8; }
};

/// An `own` header is the scale, as bfloat16.
struct Int8 : Codes<8> {
  static constexpr int kZero = 128;

  static constexpr float scale_of(uint32_t header) { return std::bit_cast<float>(header << 16); }
  static constexpr float zero_of(uint32_t /*header*/) { return kZero; }
};

/// From the top, an `own` header has the scale's exponent (5 bits, from 2^-19, and all ones for
/// NaN), its mantissa (5 bits), and the zero in quarters (6 bits). Both 16-bit types hold every
/// such scale.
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

/// Calls `visit` with the format of integer codes.
template <typename Visitor>
auto with_format(Quantization type, const Visitor& visit) {
  return type == Quantization::int8 ? visit(Int8{}) : visit(Int4{});
}

/// Where a matrix's spans fall. None crosses a unit or a scale's group, and they are the same
/// whichever units a rank holds. `own` groups start afresh in each unit. Stored ones do not, so a
/// unit that starts inside one has a short first span, and may have an empty last one.
struct Layout {
  constexpr explicit Layout(const MatrixSource& source)
      : form(source.form),
        outputs(source.outputs),
        inputs(source.inputs),
        first_input(form.is_stored() ? source.first_input : 0),
        unit(source.unit > 0 ? source.unit : round_up(inputs + 1, kGroup)),
        panels(ceil_div(outputs, kPanel)),
        lead_bytes(form.scales == ScaleType::e4m3 ? kPanel * sizeof(float) : 0),
        scale_bytes(kPanel * bytes_of(form.scales)),
        code_bytes(kPanel * kGroup * code_bits(form.codes) / 8) {
    const int starts = std::gcd(kGroup, std::gcd(unit, first_input));
    halves = form.codes == Quantization::fp4 && form.group == kGroup / 2 && starts >= 16 ? 2 : 1;
    cut = halves > 1 ? kGroup : std::gcd(kGroup, form.group);
    skew_mask = form.is_stored() && halves == 1 ? cut - 1 : 0;
    unit_blocks = ceil_div(unit + (skew_mask & -starts), cut);
    const int rest = inputs % unit;
    blocks =
        inputs / unit * unit_blocks + (rest > 0 ? ceil_div(rest + skew_of(inputs - rest), cut) : 0);
    header_blocks = starts == kGroup && form.group % kGroup == 0 ? form.group / kGroup : 1;
    phase = first_input / kGroup % header_blocks;
    header_bytes = halves * scale_bytes + (form.zeros ? kPanel : 0);
    panel_bytes = blocks > 0 ? codes_at(blocks - 1) + code_bytes : 0;
  }

  constexpr size_t bytes() const { return panels * panel_bytes; }
  /// Whether every span has `kGroup` inputs.
  constexpr bool is_full() const { return blocks * kGroup == inputs; }

  /// How far into a cut the unit at this input starts.
  constexpr int skew_of(int start) const { return (first_input + start) & skew_mask; }
  /// One span of the unit at `start`.
  constexpr Range span_in(int start, int index) const {
    const int from = start + index * cut - skew_of(start);
    const int unit_end = start + unit < inputs ? start + unit : inputs;
    const int end = from + cut < unit_end ? from + cut : unit_end;
    return Range::between(index == 0 ? start : from < end ? from : end, end);
  }
  constexpr Range span_of(int block) const {
    return span_in(block / unit_blocks * unit, block % unit_blocks);
  }
  constexpr int block_of(int input) const {
    const int start = input / unit * unit;
    return input / unit * unit_blocks + (input - start + skew_of(start)) / cut;
  }

  // Offsets in a panel.
  constexpr size_t codes_at(int block) const {
    const size_t headers = (block + phase) / header_blocks + 1;
    return lead_bytes + headers * header_bytes + static_cast<size_t>(block) * code_bytes;
  }
  constexpr size_t header_at(int block) const {
    const int first = block - (block + phase) % header_blocks;
    return codes_at(first > 0 ? first : 0) - header_bytes;
  }

  WeightForm form;
  int outputs;
  int inputs;
  int first_input;
  int unit;
  int panels;
  int lead_bytes;   ///< Of a panel's row scales.
  int scale_bytes;  ///< Of one scale for each row.
  int code_bytes;
  int halves = 1;    ///< 2 if each half of a span has its own scale.
  int cut = kGroup;  ///< The most inputs in a span.
  int skew_mask = 0;
  int unit_blocks = 0;  ///< In a whole unit.
  int blocks = 0;
  int header_blocks = 1;  ///< That share a header.
  int phase = 0;          ///< How many of the first header's blocks other ranks hold.
  int header_bytes = 0;
  size_t panel_bytes = 0;
  /// Above 0, a GPU holds FP8 in plain rows and not in panels, and runs of so many share scales.
  int fp8_rows = 0;
};

/// Steps through a panel's blocks without dividing.
struct BlockCursor {
  constexpr explicit BlockCursor(const Layout& layout)
      : header(layout.lead_bytes),
        codes(header + layout.header_bytes),
        left(layout.header_blocks - layout.phase) {}
  constexpr BlockCursor(const Layout& layout, int block)
      : header(layout.header_at(block)),
        codes(layout.codes_at(block)),
        left(layout.header_blocks - (block + layout.phase) % layout.header_blocks) {}

  constexpr void advance(const Layout& layout) {
    codes += layout.code_bytes;
    if (--left > 0) return;
    header = codes;
    codes += layout.header_bytes;
    left = layout.header_blocks;
  }

  size_t header;
  size_t codes;
  int left;  ///< Blocks with this header.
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
  /// A view of some outputs, which start a panel, of a matrix that outlives this.
  Weights(const Weights& whole, Range kept)
      : layout(whole.layout),
        data(std::shared_ptr<void>(), whole.panel(kept.first / kPanel)),
        takes_integers(whole.takes_integers) {
    layout.outputs = kept.count;
    layout.panels = ceil_div(kept.count, kPanel);
  }

  std::byte* panel(int index) const { return data.get() + index * layout.panel_bytes; }

  Layout layout;
  std::shared_ptr<std::byte> data;  ///< In the back end's device memory.
  bool takes_integers = false;      ///< On the CPU: what multiplies it is rounded to 8 bits.
};

/// Null if the matrix is not quantised.
inline const Weights* weights_of(const Matrix* matrix) {
  return dynamic_cast<const Weights*>(matrix);
}

}  // namespace lockstep::quantized
