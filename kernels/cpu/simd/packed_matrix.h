#pragma once

// Weights are cut into panels of outputs. A step is a panel's weights for one input, and a block is
// four steps.

#include <bit>
#include <memory>
#include <vector>

#include "core/arithmetic.h"
#include "kernels/cpu/kernel_table.h"
#include "kernels/cpu/range.h"
#include "kernels/cpu/simd/formats.h"
#include "kernels/cpu/simd/operands.h"
#include "kernels/layer_args.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {

/// The outputs in one panel: two vectors.
inline constexpr int kPanelWidth = 2 * kLanes;
inline constexpr int kBlockSteps = 4;
inline constexpr size_t kVectorBytes = kLanes * sizeof(float);

/// A plain bfloat16 block that has a weight which `CodedBlocks` cannot spell.
struct alignas(kCacheLine) Escape {
  std::byte bytes[kBlockSteps * kVectorBytes];
};

/// Weights as [panels, blocks]. What the last panel and the last block have beyond the matrix is
/// a copy of its edge.
struct PackedMatrix final : Matrix {
  std::shared_ptr<std::byte> data;
  DType dtype = DType::float32;
  int outputs = 0;
  int inputs = 0;

  // See `CodedBlocks`.
  bool coded = false;
  int exponent_offset = 0;
  std::vector<Escape> escapes;
  std::vector<size_t> first_escapes;  ///< For each panel, and for the end.

  int panels() const { return ceil_div(outputs, kPanelWidth); }
  int blocks() const { return ceil_div(inputs, kBlockSteps); }
  size_t block_bytes() const {
    return coded ? 3 * kVectorBytes : size_of(dtype) * kBlockSteps * kPanelWidth;
  }
  /// How many times smaller the coded weights are than the true ones.
  float shrinkage() const { return std::bit_cast<float>((127 + exponent_offset) << 23); }
  size_t panel_bytes() const { return blocks() * block_bytes(); }
  std::byte* panel(int index) const { return data.get() + index * panel_bytes(); }
  const Escape* escapes_of(int panel) const {
    return coded ? escapes.data() + first_escapes[panel] : nullptr;
  }

  void prefetch_escapes(int panel) const {
    if (!coded || panel >= panels()) return;
    std::for_each(escapes_of(panel), escapes_of(panel + 1), [](const Escape& escape) {
      for (size_t at = 0; at < sizeof(escape); at += kCacheLine) prefetch(escape.bytes + at);
    });
  }
};

/// Where a step keeps a column. In bfloat16 a 32-bit lane holds a column of each vector, so that
/// one load feeds both and each widens in one instruction.
constexpr int place_of_column(DType type, int column) {
  return type == DType::bfloat16 ? 2 * (column % kLanes) + column / kLanes : column;
}

// Each kind of block has `read`, which calls `visit(step, low, high, shrunk)` for its steps in
// order. `shrunk` says that the weights are divided by the matrix's `shrinkage`.

template <typename Format>
struct PlainBlocks {
  using Stored = typename Format::Stored;
  static constexpr size_t kBytes = sizeof(Stored) * kBlockSteps * kPanelWidth;

  template <typename Visitor>
  static HWY_INLINE void read(const std::byte* block, const Escape* /*escapes*/,
                              const Visitor& visit) {
    LOCKSTEP_UNROLL
    for (int step = 0; step < kBlockSteps; ++step) {
      const Stored* stored = reinterpret_cast<const Stored*>(block) + step * kPanelWidth;
      if constexpr (std::is_same_v<Format, BFloat16>) {
        const Words pairs = hn::LoadU(kWords, reinterpret_cast<const uint32_t*>(stored));
        visit(step, from_bits(hn::ShiftLeft<16>(pairs)), from_bits(pairs & word(0xffff0000U)),
              false);
      } else {
        visit(step, Format::load(stored), Format::load(stored + kLanes), false);
      }
    }
  }
};

#if HWY_TARGET != HWY_SCALAR
inline constexpr int kMantissaBits = 7;
inline constexpr hn::ScalableTag<int16_t> kSlots;
using Slots = hn::Vec<hn::ScalableTag<int16_t>>;

/// From any address.
HWY_INLINE Slots load_slots(const std::byte* from) {
  return hn::BitCast(kSlots,
                     hn::LoadU(hn::ScalableTag<uint8_t>(), reinterpret_cast<const uint8_t*>(from)));
}

/// bfloat16 in 12 bits, without loss, since a decode waits for memory.
///
/// Nearly all of a matrix's weights have one of 15 exponents. Less `exponent_offset`, those leave
/// the top four bits of the exponent spare. So a block is three steps, whose spare bits spell the
/// fourth, and one AND turns a 16-bit slot into a float. A block with any other weight is only
/// `kEscaped`, and then the number of an `Escape` within the panel.
struct CodedBlocks {
  static constexpr size_t kBytes = 3 * kVectorBytes;
  static constexpr int kExponents = 15;
  static constexpr int16_t kSpareBits = 0x7800;
  static constexpr uint32_t kEscaped = 1;  ///< A subnormal number, which no slot holds.

  /// The fourth step's sign, exponent and mantissa, in bits 14 to 3. A different step's spare bits
  /// land on each third of that, and were chosen to cancel whatever else does.
  static HWY_INLINE Slots fourth_step(const std::byte* block) {
    return load_slots(block + 1) ^ load_slots(block + kVectorBytes) ^
           hn::ShiftRight<4>(load_slots(block + 2 * kVectorBytes));
  }

  /// Loads two bytes before the block too, and ignores them.
  template <typename Visitor>
  static HWY_INLINE void read(const std::byte* block, const Escape* escapes, const Visitor& visit) {
    const auto* header = reinterpret_cast<const uint32_t*>(block);
    if (HWY_UNLIKELY(header[0] == kEscaped)) {
      return PlainBlocks<BFloat16>::read(escapes[header[1]].bytes, nullptr, visit);
    }
    const auto upper = [](auto pairs) LOCKSTEP_INLINE_LAMBDA {
      return from_bits(hn::BitCast(kWords, pairs) & word(~uint32_t{kSpareBits} << 16));
    };
    LOCKSTEP_UNROLL
    for (int step = 0; step < 3; ++step) {
      const std::byte* slots = block + step * kVectorBytes;
      visit(step, upper(load_slots(slots - 2)), upper(load_slots(slots)), true);
    }
    const Slots fourth = fourth_step(block);
    const Words pairs = hn::BitCast(kWords, hn::ShiftRight<4>(fourth + fourth));
    visit(3, upper(hn::ShiftLeft<16>(pairs)), upper(pairs), true);
  }
};
#else
using CodedBlocks = PlainBlocks<BFloat16>;  // Scalar code does not wait for memory.
#endif

/// Calls `visit` with the `std::type_identity` of a matrix's kind of block.
template <typename Visitor>
HWY_INLINE auto with_blocks(const PackedMatrix& matrix, const Visitor& visit) {
  using std::type_identity;
  if (matrix.coded) return visit(type_identity<CodedBlocks>());
  if (matrix.dtype == DType::bfloat16) return visit(type_identity<PlainBlocks<BFloat16>>());
  if (matrix.dtype == DType::float16) return visit(type_identity<PlainBlocks<Float16>>());
  return visit(type_identity<PlainBlocks<Float32>>());
}

/// Whether a matmul rounds its inputs to bfloat16. The answer is the same for every share of it.
inline bool multiplies_pairs(const Context& context, const MatmulArgs& args) {
  return context.rounds_matmul_inputs && args.unit % 2 == 0 &&
         static_cast<const PackedMatrix&>(*args.weight).dtype == DType::bfloat16;
}

/// Calls `visit(step, low, high, shrunk)` for a block's steps, counted in words of `Math`.
template <typename Math, typename Blocks, typename Visitor>
HWY_INLINE void read_words(const std::byte* block, const Escape* escapes, const Visitor& visit) {
  if constexpr (Math::kPerWord == 1) {
    Blocks::read(block, escapes, visit);
  } else {
    Floats even[2] = {};
    Blocks::read(block, escapes,
                 [&](int step, Floats low, Floats high, bool shrunk) LOCKSTEP_INLINE_LAMBDA {
                   if (step % 2 == 1) {
                     visit(step / 2, pair_up(even[0], low), pair_up(even[1], high), shrunk);
                   }
                   even[0] = low;
                   even[1] = high;
                 });
  }
}

/// Calls `visit(step, low, high)` for those words, with shrunk weights at their full size.
template <typename Math, typename Blocks, typename Visitor>
HWY_INLINE void read_enlarged(const std::byte* block, const Escape* escapes, Floats shrinkage,
                              const Visitor& visit) {
  read_words<Math, Blocks>(
      block, escapes, [&](int step, Floats low, Floats high, bool shrunk) LOCKSTEP_INLINE_LAMBDA {
        visit(step, shrunk ? Math::enlarge(low, shrinkage) : low,
              shrunk ? Math::enlarge(high, shrinkage) : high);
      });
}

/// Writes some of a panel's blocks as words of `Math`, in [steps, kPanelWidth].
template <typename Math>
void stage_blocks(const PackedMatrix& matrix, int panel, Range blocks, float* to) {
  with_blocks(matrix, [&]<typename Blocks>(std::type_identity<Blocks>) {
    const Floats shrinkage = splat(matrix.shrinkage());
    const Escape* escapes = matrix.escapes_of(panel);
    const std::byte* block = matrix.panel(panel) + blocks.begin * Blocks::kBytes;
    float* staged = to;
    for (int left = blocks.size(); left > 0; --left) {
      read_enlarged<Math, Blocks>(block, escapes, shrinkage,
                                  [=](int step, Floats low, Floats high) LOCKSTEP_INLINE_LAMBDA {
                                    float* line = staged + step * kPanelWidth;
                                    store(low, line);
                                    store(high, line + kLanes);
                                  });
      block += Blocks::kBytes;
      staged += kBlockSteps / Math::kPerWord * kPanelWidth;
    }
  });
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
