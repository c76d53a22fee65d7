#pragma once

// Makes `CodedBlocks` from plain ones.

#include <array>
#include <numeric>
#include <optional>
#include <vector>

#include "kernels/cpu/simd/weight_blocks.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {

#if HWY_TARGET != HWY_SCALAR
/// Finds the `exponent_offset` with which the most blocks can be coded.
class ExponentSurvey {
 public:
  void add(const std::byte* plain, int blocks) {
    const Slots top = hn::Set(kSlots, INT16_MAX);
    for (int block = 0; block < blocks; ++block) {
      Slots lows = top;
      Slots highs = hn::Zero(kSlots);
      for (int step = 0; step < kBlockSteps; ++step, plain += kVectorBytes) {
        const Slots magnitudes = load_slots(plain) & top;
        lows = hn::Min(lows, hn::IfThenElse(magnitudes == hn::Zero(kSlots), top, magnitudes));
        highs = hn::Max(highs, magnitudes);
      }
      const int least = hn::GetLane(hn::MinOfLanes(kSlots, lows));
      const int most = hn::GetLane(hn::MaxOfLanes(kSlots, highs));
      const int first = std::max((most >> kMantissaBits) - CodedBlocks::kExponents, 0);
      const int end = std::min(least >> kMantissaBits, kOffsets);
      if (first >= end) continue;
      ++steps_[first];
      --steps_[end];
    }
    blocks_ += blocks;
  }

  /// None if so many blocks would escape that coding does not pay.
  std::optional<int> best() const {
    std::array<int64_t, kOffsets + 1> coded = {};
    std::partial_sum(steps_.begin(), steps_.end(), coded.begin());
    const auto* most = std::ranges::max_element(coded);
    if (*most * 8 < blocks_ * 7) return std::nullopt;
    return static_cast<int>(most - coded.data());
  }

 private:
  /// With a larger offset, ordinary inputs would overflow when they make up for it.
  static constexpr int kOffsets = 119;

  /// How many more blocks each offset can code than the one before it.
  std::array<int64_t, kOffsets + 1> steps_ = {};
  int64_t blocks_ = 0;
};

/// False, with the block in any state, if a weight does not fit.
HWY_INLINE bool code_block(const std::byte* plain, int exponent_offset, std::byte* block) {
  const auto all = [](int bits) { return hn::Set(kSlots, static_cast<int16_t>(bits)); };
  const auto put = [&](int step, Slots slots) {
    hn::StoreU(slots, kSlots, reinterpret_cast<int16_t*>(block + step * kVectorBytes));
  };
  Slots codes[kBlockSteps];
  auto misfits = hn::FirstN(kSlots, 0);
  LOCKSTEP_UNROLL
  for (int step = 0; step < kBlockSteps; ++step) {
    const Slots weights = load_slots(plain + step * kVectorBytes);
    const Slots magnitudes = weights & all(INT16_MAX);
    const auto is_zero = magnitudes == all(0);
    const Slots shrunk = magnitudes - all(exponent_offset << kMantissaBits);
    const auto is_outside = hn::Or(shrunk<all(1 << kMantissaBits), shrunk> all(
        ((CodedBlocks::kExponents + 1) << kMantissaBits) - 1));
    misfits = hn::Or(misfits, hn::AndNot(is_zero, is_outside));
    codes[step] = (weights ^ magnitudes) | hn::IfThenZeroElse(is_zero, shrunk);
    if (step < 3) put(step, codes[step]);
  }
  const Slots wanted = (hn::ShiftRight<1>(codes[3]) & all(0x4000)) | hn::ShiftLeft<3>(codes[3]);
  const Slots wrong = wanted ^ CodedBlocks::fourth_step(block);
  const Slots spare = all(CodedBlocks::kSpareBits);
  put(0, codes[0] | (hn::ShiftLeft<8>(wrong) & spare));
  put(1, codes[1] | (wrong & spare));
  put(2, codes[2] | (hn::ShiftLeft<4>(wrong) & spare));
  return hn::AllFalse(kSlots, misfits);
}

/// Codes one panel, and appends its escapes.
inline void code_panel(const std::byte* plain, int blocks, int exponent_offset, std::byte* to,
                       std::vector<Escape>& escapes) {
  uint32_t escaped = 0;
  for (int left = blocks; left > 0; --left) {
    if (HWY_UNLIKELY(!code_block(plain, exponent_offset, to))) {
      const uint32_t header[] = {CodedBlocks::kEscaped, escaped++};
      std::memcpy(to, header, sizeof(header));
      std::memcpy(escapes.emplace_back().bytes, plain, sizeof(Escape::bytes));
    }
    plain += PlainBlocks<BFloat16>::kBytes;
    to += CodedBlocks::kBytes;
  }
}
#else
struct ExponentSurvey {
  static void add(const std::byte* /*plain*/, int /*blocks*/) {}
  static std::optional<int> best() { return std::nullopt; }
};
inline void code_panel(const std::byte*, int, int, std::byte*, std::vector<Escape>&) {}
#endif

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
