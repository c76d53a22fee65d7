#pragma once

// The inner loop of a matmul of bfloat16 weights on AMX. Each float32 input is rounded to one
// bfloat16 term, or else is the exact sum of three. Each output is one chain over chunks of inputs,
// which start afresh in each unit, whatever the tile that holds it.
//
// Vector work overlaps tile work only if their instructions alternate closely. So staging weights,
// prefetching and adding up units all go in slots between a chunk's products.

#include <utility>

#include "kernels/cpu/simd/amx.h"
#include "kernels/cpu/simd/packed_matrix.h"

#if HWY_TARGET == HWY_AVX3
HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {

inline constexpr int kExactTerms = 3;
/// The inputs of one tile product.
inline constexpr int kChunk = 32;
/// A chunk has a slot for each of its blocks of weights.
inline constexpr int kSlotsInChunk = kChunk / kBlockSteps;
inline constexpr int kBlockWords = kBlockSteps / 2 * kPanelWidth;
inline constexpr int kChunkWords = kSlotsInChunk * kBlockWords;
/// A tile cannot be loaded until its stores have landed, so staging keeps this many chunks ahead.
inline constexpr int kStagedAhead = 2;
/// A band is the rows of one or two tiles.
inline constexpr int kMostBandRows = 2 * amx::kMostRows;

/// Walks through the chunks of some inputs.
class Chunks {
 public:
  Chunks(Range inputs, int unit)
      : at_(inputs.first),
        end_(inputs.end()),
        unit_(unit > 0 ? unit : inputs.count),
        unit_end_(at_ + std::min(unit_, inputs.count)) {}

  bool done() const { return at_ == end_; }
  Range inputs() const { return Range::between(at_, std::min(at_ + kChunk, unit_end_)); }
  /// Moves on, and says whether the chunk was the last of its unit.
  bool next() {
    at_ = inputs().end();
    if (at_ < unit_end_) return false;
    unit_end_ += std::min(unit_, end_ - at_);
    return true;
  }

 private:
  int at_;
  int end_;
  int unit_;
  int unit_end_;
};

/// Writes a chunk of one row as its terms, the least first.
template <int kTerms>
HWY_INLINE void split_into_terms(const float* from, int count, std::byte* to, size_t term_pitch) {
  Floats rest[] = {load_some(from, count),
                   count > kLanes ? load_some(from + kLanes, count - kLanes) : splat(0)};
  if constexpr (kTerms == 1) {
    PairMath::store_two(rest[0], rest[1], reinterpret_cast<float*>(to));
  } else {
    const Slots upper_halves = hn::Iota(kSlots, 0) * hn::Set(kSlots, 2) + hn::Set(kSlots, 1);
    LOCKSTEP_UNROLL
    for (int term = kTerms - 1; term >= 0; --term) {
      _mm512_store_si512(
          to + term * term_pitch,
          _mm512_permutex2var_epi16(bits_of(rest[0]).raw, upper_halves.raw, bits_of(rest[1]).raw));
      for (Floats& values : rest) values -= from_bits(bits_of(values) & word(0xffff0000U));
    }
  }
}

/// Turns a panel's blocks into rows of a tile of weights. It does what `stage_blocks<PairMath>`
/// does, in fewer instructions.
template <typename Blocks>
class PairStager {
 public:
  HWY_INLINE PairStager(const PackedMatrix& matrix, int panel)
      : raise_(hn::Set(kSlots, static_cast<int16_t>(matrix.exponent_offset << kMantissaBits))),
        escapes_(matrix.escapes_of(panel)) {}

  HWY_INLINE void stage(const std::byte* block, float* to) const {
    if constexpr (std::is_same_v<Blocks, CodedBlocks>) {
      const auto* header = reinterpret_cast<const uint32_t*>(block);
      if (HWY_LIKELY(header[0] != CodedBlocks::kEscaped)) {
        const Slots fourth = CodedBlocks::fourth_step(block);
        pair<true>(step_of(block, 0), step_of(block, 1), to);
        pair<true>(step_of(block, 2), hn::ShiftRight<4>(fourth + fourth), to + kPanelWidth);
        return;
      }
      block = escapes_[header[1]].bytes;
    }
    pair<false>(step_of(block, 0), step_of(block, 1), to);
    pair<false>(step_of(block, 2), step_of(block, 3), to + kPanelWidth);
  }

 private:
  static HWY_INLINE Slots step_of(const std::byte* block, int step) {
    return load_slots(block + step * kVectorBytes);
  }

  HWY_INLINE __m512i enlarge(__m512i slots) const {
    const __m512i shrunk = slots & _mm512_set1_epi16(~CodedBlocks::kSpareBits);
    const __m512i exponents = _mm512_set1_epi16(CodedBlocks::kExponents << kMantissaBits);
    return _mm512_mask_add_epi16(shrunk, _mm512_test_epi16_mask(slots, exponents), shrunk,
                                 raise_.raw);
  }

  template <bool kShrunk>
  HWY_INLINE void pair(Slots even, Slots odd, float* to) const {
    constexpr __mmask64 kUpper = 0xcccc'cccc'cccc'cccc;
    const __m512i swap = _mm512_set4_epi32(0x0d0c0f0e, 0x09080b0a, 0x05040706, 0x01000302);
    const __m512i low = _mm512_mask_shuffle_epi8(even.raw, kUpper, odd.raw, swap);
    const __m512i high = _mm512_mask_shuffle_epi8(odd.raw, ~kUpper, even.raw, swap);
    _mm512_store_si512(to, kShrunk ? enlarge(low) : low);
    _mm512_store_si512(to + kLanes, kShrunk ? enlarge(high) : high);
  }

  Slots raise_;
  const Escape* escapes_;
};

/// Stands in for `add_on_grid`, in half the instructions. Totals are held with an offset, so that
/// adding a unit's sum rounds it to a multiple of 2^-29. Rounding down has no ties, which would go
/// by the total.
class GridTotals {
 public:
  /// `sums` are added in `parts`.
  HWY_INLINE GridTotals(const float* sums, double* totals, int rows, int parts)
      : sums_(sums),
        totals_(totals),
        end_(rows * kPanelWidth),
        part_(ceil_div(rows, parts) * kPanelWidth),
        next_(end_) {
    for (size_t i = 0; i < end_; i += kDoubleLanes) _mm512_store_pd(totals_ + i, offset());
  }

  /// Call it when the sums are a new unit's.
  HWY_INLINE void restart() { next_ = 0; }
  HWY_INLINE void add_part() { add_until(std::min(next_ + part_, end_)); }
  HWY_INLINE void add_rest() { add_until(end_); }
  HWY_INLINE void finish() {
    add_rest();
    for (size_t i = 0; i < end_; i += kDoubleLanes) {
      _mm512_store_pd(totals_ + i, _mm512_load_pd(totals_ + i) - offset());
    }
  }

 private:
  static HWY_INLINE __m512d offset() { return _mm512_set1_pd(0x1.8p23); }

  HWY_INLINE void add_until(size_t end) {
    for (; next_ < end; next_ += kPanelWidth) {
      LOCKSTEP_UNROLL
      for (int i = 0; i < kPanelWidth; i += kDoubleLanes) {
        double* total = totals_ + next_ + i;
        const Doubles sum = hn::PromoteTo(kDoubles, hn::Load(kNarrowedDoubles, sums_ + next_ + i));
        Doubles after = hn::Load(kDoubles, total);
        asm("vaddpd %{rd-sae%}, %1, %0, %0" : "+v"(after.raw) : "v"(sum.raw));
        hn::Store(after, kDoubles, total);
      }
    }
  }

  const float* sums_;
  double* totals_;
  size_t end_;
  size_t part_;
  size_t next_;
};

/// Prefetches weights. Memory serves several pages faster than one, so it reads them in sets, a
/// line of each at a time.
class ReadAhead {
 public:
  static constexpr uintptr_t kPages = 4;
  static constexpr uintptr_t kStepBytes = kPages * kCacheLine;

  /// `calls` of `keep_pace` get through it all.
  ReadAhead(const std::byte* begin, const std::byte* end, int64_t calls)
      : at_(reinterpret_cast<uintptr_t>(begin) / kSetBytes * kSetBytes),
        due_(at_),
        end_(round_up(reinterpret_cast<uintptr_t>(end), kSetBytes)),
        pace_(ceil_div(end_ - at_, calls)) {}

  HWY_INLINE void step() {
    if (at_ < end_) read_lines();
  }
  HWY_INLINE void advance(size_t bytes) {
    for (due_ = std::min(due_ + bytes, end_); at_ < due_;) read_lines();
  }
  HWY_INLINE void keep_pace() { advance(pace_); }

 private:
  static constexpr uintptr_t kPageBytes = 4096;
  static constexpr uintptr_t kSetBytes = kPages * kPageBytes;

  HWY_INLINE void read_lines() {
    const uintptr_t line = at_ / kSetBytes * kSetBytes + at_ % kSetBytes / kPages;
    LOCKSTEP_UNROLL
    for (uintptr_t page = 0; page < kPages; ++page) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): it is never read.
      prefetch_far(reinterpret_cast<const void*>(line + page * kPageBytes));
    }
    at_ += kStepBytes;
  }

  uintptr_t at_;  ///< How far it would be, if it read in address order.
  uintptr_t due_;
  uintptr_t end_;
  size_t pace_;
};

/// One band of rows times some inputs of one panel.
struct BandProduct {
  const PackedMatrix* matrix = nullptr;
  int panel = 0;
  Range inputs;
  int unit = 0;
  int rows = 0;
  int tile_rows = 0;
  const std::byte* terms = nullptr;  ///< [chunks, terms, tiles, tile_rows]
  float* staged = nullptr;           ///< Chunk c's weights are at `c & ring`.
  unsigned ring = 0;
  bool stages = false;  ///< Otherwise an earlier band has.
  // Both are [kMostBandRows, kPanelWidth]. The result is in `totals` if there are units.
  float* sums = nullptr;
  double* totals = nullptr;
  const std::byte* out = nullptr;  ///< Where it will go, which is only prefetched.
  size_t out_pitch = 0;
  bool resumes = false;  ///< Whether the chains go on from `sums`.
};

/// Calls `fill(slot)` for each slot. A lone tile's terms take the registers of the missing one.
template <int kTerms, int kTiles, typename Filler>
HWY_INLINE void multiply_chunk(const float* weights, const std::byte* terms, size_t tile_bytes,
                               const Filler& fill) {
  using amx::add_pair_products;
  amx::load_weights<0>(weights);
  fill(0);
  if constexpr (kTerms == 1) {
    kTiles == 1 ? amx::load<4>(terms, amx::kRowBytes) : amx::load_once<4>(terms, amx::kRowBytes);
    fill(1);
    add_pair_products<0, 4>();
    fill(2);
    amx::load_weights<1>(weights);
    fill(3);
    add_pair_products<1, 4>();
    fill(4);
    if constexpr (kTiles > 1) amx::load_once<5>(terms + tile_bytes, amx::kRowBytes);
    fill(5);
    if constexpr (kTiles > 1) add_pair_products<2, 5>();
    fill(6);
    if constexpr (kTiles > 1) add_pair_products<3, 5>();
  } else if constexpr (kTiles == 1) {
    amx::load<2>(terms, amx::kRowBytes);
    add_pair_products<0, 2>();
    fill(1);
    amx::load<3>(terms + tile_bytes, amx::kRowBytes);
    add_pair_products<0, 3>();
    fill(2);
    amx::load<4>(terms + 2 * tile_bytes, amx::kRowBytes);
    add_pair_products<0, 4>();
    fill(3);
    amx::load_weights<1>(weights);
    fill(4);
    add_pair_products<1, 2>();
    fill(5);
    add_pair_products<1, 3>();
    fill(6);
    add_pair_products<1, 4>();
  } else {
    LOCKSTEP_UNROLL
    for (int term = 0; term < kTerms; ++term, terms += 2 * tile_bytes) {
      amx::load_once<4>(terms, amx::kRowBytes);
      add_pair_products<0, 4>();
      if (term == 0) amx::load_weights<1>(weights);
      add_pair_products<1, 4>();
      fill(2 * term + 1);
      amx::load_once<5>(terms + tile_bytes, amx::kRowBytes);
      add_pair_products<2, 5>();
      add_pair_products<3, 5>();
      fill(2 * term + 2);
    }
  }
  fill(7);
}

template <typename Blocks, int kTerms, int kTiles, bool kOnGrid>
HWY_INLINE void multiply_band(const BandProduct& band, ReadAhead& ahead) {
  const size_t tile_bytes = amx::kRowBytes * band.tile_rows;
  float* const lower_sums = band.sums + band.tile_rows * kPanelWidth;
  GridTotals totals(band.sums, band.totals, kOnGrid ? band.rows : 0,
                    kOnGrid ? kSlotsInChunk / 2 * ceil_div(band.unit, kChunk) : 1);

  const PairStager<Blocks> stager(*band.matrix, band.panel);
  const std::byte* block =
      band.matrix->panel(band.panel) + band.inputs.first / kBlockSteps * Blocks::kBytes;
  Chunks unstaged(band.stages ? band.inputs : Range(), band.unit);
  const auto place_of = [&](unsigned chunk) LOCKSTEP_INLINE_LAMBDA {
    return band.staged + (chunk & band.ring) * kChunkWords;
  };
  // Zero inputs would not cancel what a short chunk's place held before, which may be infinite.
  const auto stage_at_once = [&](float* to) LOCKSTEP_INLINE_LAMBDA {
    float* const end = to + kChunkWords;
    for (int left = unstaged.inputs().count; left > 0; left -= kBlockSteps) {
      stager.stage(block, to);
      block += Blocks::kBytes;
      to += kBlockWords;
    }
    for (; to < end; to += kLanes) store(splat(0), to);
    unstaged.next();
  };
  for (int i = 0; i < kStagedAhead && !unstaged.done(); ++i) stage_at_once(place_of(i));

  band.resumes ? amx::load_sums<0>(band.sums) : amx::zero_sums<0>();
  if (kTiles > 1) band.resumes ? amx::load_sums<1>(lower_sums) : amx::zero_sums<1>();
  const std::byte* out = band.out;
  const std::byte* const out_end = out + band.rows * band.out_pitch;
  const auto fill = [&](int slot) LOCKSTEP_INLINE_LAMBDA {
    // A lone tile waits for memory, and a fixed pattern of prefetches spares it missed branches.
    constexpr size_t kSteps = kSlotsInChunk * Blocks::kBytes / ReadAhead::kStepBytes;
    if (kTiles == 1 && slot * kSteps % kSlotsInChunk < kSteps) ahead.step();
    if (kTiles > 1 && slot % 2 == 0) ahead.keep_pace();
    if (kOnGrid && slot % 2 == 1) totals.add_part();
    if (slot % (4 / kTiles) == 1 && out != out_end) {
      LOCKSTEP_UNROLL
      for (int line = 0; line < (kOnGrid ? 4 : 2); ++line) prefetch_far(out + line * kCacheLine);
      out += band.out_pitch;
    }
  };
  const std::byte* terms = band.terms;
  Chunks chunks(band.inputs, band.unit);
  for (unsigned chunk = 0; !chunks.done(); ++chunk, terms += kTerms * kTiles * tile_bytes) {
    float* const to = place_of(chunk + kStagedAhead);
    if (unstaged.inputs().count == kChunk) {
      multiply_chunk<kTerms, kTiles>(
          place_of(chunk), terms, tile_bytes, [&](int slot) LOCKSTEP_INLINE_LAMBDA {
            stager.stage(block + slot * Blocks::kBytes, to + slot * kBlockWords);
            fill(slot);
          });
      block += kSlotsInChunk * Blocks::kBytes;
      unstaged.next();
    } else {
      if (!unstaged.done()) stage_at_once(to);
      multiply_chunk<kTerms, kTiles>(place_of(chunk), terms, tile_bytes, fill);
    }
    if (!chunks.next()) continue;
    if (kOnGrid) totals.add_rest();
    amx::store_sums<0>(band.sums);
    amx::zero_sums<0>();
    if (kTiles > 1) amx::store_sums<1>(lower_sums);
    if (kTiles > 1) amx::zero_sums<1>();
    totals.restart();
  }
  if (kOnGrid) totals.finish();
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
#endif
