#pragma once

// Weights are cut into panels of outputs. A step is a panel's weights for one input, and a block is
// four steps.

#include "kernels/cpu/simd/formats.h"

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

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
