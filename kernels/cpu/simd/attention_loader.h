#pragma once

// Finds a tile in any cache, and brings it into the form that the products take: keys as
// [head words, tile] and values as sheets of [tile words, width]. Whatever reads a tile prefetches
// the next, so that memory stays busy during the arithmetic.

#include <bit>

#include "core/arithmetic.h"
#include "kernels/cpu/kernel_table.h"
#include "kernels/cpu/simd/attention_product.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {

/// From the first key of a set to its last, within the tile. The set is not empty.
constexpr Range span_of(KeySet keys) {
  return Range::between(std::countr_zero(keys), kKeyTile - std::countl_zero(keys));
}

struct KeyTile {
  Range range;                    ///< The keys that it covers, by their place in the sequence.
  KeySet kept = 0;                ///< By any row.
  KeySet kept_by[kMaxBlockRows];  ///< By each row.
  // Where each key and value starts. Those that no row keeps point to zeros.
  const std::byte* keys[kKeyTile];
  const std::byte* values[kKeyTile];

  /// Which of the `kLanes` keys from `first` are kept.
  KeySet kept_from(int first) const { return kept >> first & ((KeySet{1} << kLanes) - 1); }

  /// In the back end's own layout, element 0 of the `kLanes` keys from `first`. Those that are not
  /// kept may hold anything: their scores are masked.
  template <typename Stored>
  const Stored* key_lanes(int first) const {
    const int lane = kept_from(first) == 0 ? 0 : std::countr_zero(kept_from(first));
    return reinterpret_cast<const Stored*>(keys[first + lane]) - lane;
  }
};

/// Writes one row of sheets that have `rows`.
template <typename Format>
HWY_INLINE void widen_into_sheets(const std::byte* from, int count, int rows, float* to) {
  const auto* stored = reinterpret_cast<const typename Format::Stored*>(from);
  for (; count >= kSheet; count -= kSheet, stored += kSheet, to += rows * kSheet) {
    LOCKSTEP_UNROLL
    for (int i = 0; i < kSheet; i += kLanes) store(Format::load(stored + i), to + i);
  }
  widen<Format>(stored, count, to);
}

/// The tile to read and the one to prefetch.
struct TilePair {
  const KeyTile& now;
  const KeyTile& next;
};

/// Prefetches the keys or the values of a tile whose panels are each one run of memory. It goes
/// through the panels side by side, since one stream would leave the memory bus half idle.
template <typename Stored>
class PanelPrefetcher {
 public:
  explicit PanelPrefetcher(const std::byte* const* starts) {
    LOCKSTEP_UNROLL
    for (int i = 0; i < kPanels; ++i) panels_[i] = starts[i * kKeyPanel];
  }

  /// Keeps pace with a product over strips of this width.
  template <int kVectors>
  HWY_INLINE void read_ahead() {
    advance(sizeof(Stored) * kVectors * kLanes * kUnrolledSteps / kPanels);
  }

  HWY_INLINE void advance(size_t bytes) {
    for (size_t line = 0; line < bytes; line += kCacheLine) {
      LOCKSTEP_UNROLL
      for (const std::byte* panel : panels_) prefetch(panel + offset_ + line);
    }
    offset_ += bytes;
  }

 private:
  static constexpr int kPanels = kKeyTile / kKeyPanel;

  const std::byte* panels_[kPanels];
  size_t offset_ = 0;
};

/// An operand that reads keys where they are, in the back end's own layout.
template <typename Format, typename Stored = typename Format::Stored>
class CachedKeys : public PanelPrefetcher<Stored> {
 public:
  template <int kVectors>
  struct Strip {
    const Stored* lanes[kVectors];

    HWY_INLINE Floats load(size_t k, int v) const { return Format::load(lanes[v] + k * kKeyPanel); }
  };

  explicit CachedKeys(TilePair tiles)
      : PanelPrefetcher<Stored>(tiles.next.keys), tile_(&tiles.now) {}

  template <int kVectors>
  HWY_INLINE Strip<kVectors> strip(int column) const {
    Strip<kVectors> strip{};
    LOCKSTEP_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      strip.lanes[v] = tile_->template key_lanes<Stored>(column + v * kLanes);
    }
    return strip;
  }

 private:
  const KeyTile* tile_;
};

/// An operand that reads values where they are, if the head is whole vectors.
template <typename Format, typename Stored = typename Format::Stored>
class CachedValues : public PanelPrefetcher<Stored> {
 public:
  struct Strip {
    const std::byte* const* values;
    size_t column;

    HWY_INLINE Floats load(size_t k, int v) const {
      return Format::load(reinterpret_cast<const Stored*>(values[k]) + column + v * kLanes);
    }
  };

  explicit CachedValues(TilePair tiles)
      : PanelPrefetcher<Stored>(tiles.next.values), values_(tiles.now.values) {}

  template <int kVectors>
  HWY_INLINE Strip strip(size_t column) const {
    return {values_, column};
  }

 private:
  const std::byte* const* values_;
};

class TileLoader {
 public:
  TileLoader(const AttendArgs& args, const QueryBlock& block)
      : cache_(args.cache),
        table_(args.batch.block_tables + args.batch.sequences[block.sequence].table_offset),
        first_slot_(args.batch.sequences[block.sequence].first_slot),
        head_(block.kv_head),
        dim_(args.heads.head_dim),
        width_(round_up(dim_, kLanes)),
        element_bytes_(static_cast<int64_t>(size_of(cache_.dtype))) {}

  /// Whether `KeyTile::key_lanes` holds.
  bool has_key_lanes() const { return cache_.packed && first_slot_ % kLanes == 0; }

  /// Whether a head's values lie side by side, in whole vectors.
  bool has_value_runs() const { return cache_.values.slot_stride == dim_ && width_ == dim_; }

  /// For a tile that follows no other.
  void prefetch_whole(const KeyTile& tile) const {
    if (tile.kept == 0 || !has_key_lanes()) return;
    for (const std::byte* const* starts : {tile.keys, tile.values}) {
      PanelPrefetcher<std::byte>(starts).advance(element_bytes_ * dim_ * kKeyPanel);
    }
  }

  /// Sets the addresses of a tile whose range and kept keys are set.
  void locate(KeyTile& tile) const {
    if (tile.kept == 0) {
      std::ranges::fill(tile.keys, kZeros);
      std::ranges::fill(tile.values, kZeros);
      return;
    }
    locate_span(tile);
    for (KeySet dropped = ~tile.kept; dropped != 0; dropped &= dropped - 1) {
      tile.keys[std::countr_zero(dropped)] = kZeros;
      tile.values[std::countr_zero(dropped)] = kZeros;
    }
  }

  template <typename Math>
  void stage_keys(TilePair tiles, float* to) const {
    for (int first = 0; first < kKeyTile; first += kLanes) {
      if (tiles.now.kept_from(first) == 0) continue;
      if constexpr (Math::kPerWord == 2) {
        transpose(tiles.now.keys + first, tiles.next.keys + first, dim_ / 2, to + first);
      } else {
        with_format(cache_.dtype, [&]<typename Format>(Format) {
          stage_key_lanes<Format>(tiles, first, to + first);
        });
      }
    }
  }

  template <typename Math>
  void stage_values(TilePair tiles, float* to) const {
    const Range span = span_of(tiles.now.kept);
    if constexpr (Math::kPerWord == 2) {
      for (int pair = span.first / 2; 2 * pair < span.end(); ++pair) {
        prefetch_head(tiles.next.values[2 * pair]);
        prefetch_head(tiles.next.values[2 * pair + 1]);
        interleave(tiles.now.values + 2 * pair, to + pair * kSheet);
      }
    } else {
      with_format(cache_.dtype, [&]<typename Format>(Format) {
        for (int key = span.first; key < span.end(); ++key) {
          prefetch_head(tiles.next.values[key]);
          widen_into_sheets<Format>(tiles.now.values[key], dim_, kKeyTile, to + key * kSheet);
        }
      });
    }
  }

 private:
  alignas(
      kCacheLine) static constexpr std::byte kZeros[kMaxHeadDim * kKeyPanel * sizeof(float)] = {};

  const std::byte* address(const PagedTensor& tensor, int64_t block, int64_t slot) const {
    const int64_t offset =
        block * tensor.block_stride + slot * tensor.slot_stride + head_ * tensor.head_stride;
    return static_cast<const std::byte*>(tensor.data) + offset * element_bytes_;
  }

  /// Goes through runs of keys that are evenly spaced in memory.
  void locate_span(KeyTile& tile) const {
    const Range span = span_of(tile.kept);
    const int64_t first =
        int64_t{first_slot_} + tile.range.first / kKeyTile * kKeyTile + span.first;
    const int32_t* block = table_ + first / cache_.block_size;
    auto slot = static_cast<int>(first % cache_.block_size);
    const int64_t key_step = (cache_.packed ? 1 : cache_.keys.slot_stride) * element_bytes_;
    const int64_t value_step = cache_.values.slot_stride * element_bytes_;
    for (int key = span.first; key < span.end();) {
      const int lane = cache_.packed ? slot % kKeyPanel : 0;
      const int run =
          std::min(span.end() - key, cache_.packed ? kKeyPanel - lane : cache_.block_size - slot);
      const std::byte* keys = address(cache_.keys, *block, slot - lane) + lane * element_bytes_;
      const std::byte* values = address(cache_.values, *block, slot);
      for (int i = 0; i < run; ++i, ++key) {
        tile.keys[key] = keys + i * key_step;
        tile.values[key] = values + i * value_step;
      }
      slot += run;
      if (slot == cache_.block_size) {
        slot = 0;
        ++block;
      }
    }
  }

  HWY_INLINE void prefetch_head(const std::byte* head) const {
    for (int64_t at = 0; at < dim_ * element_bytes_; at += kCacheLine) prefetch(head + at);
  }

  /// Turns `kLanes` rows into columns of the tile, four words at a time. Prefetches rows of the
  /// same length from `ahead`, if that is given.
  static void transpose(const std::byte* const* rows, const std::byte* const* ahead, int words,
                        float* to) {
    const int lines = ceil_div(words, 16);
    int row = 0;
    for (int first = 0; first < words; first += 4) {
      for (; ahead != nullptr && row * words < (first + 4) * kLanes; ++row) {
        for (int line = 0; line < lines; ++line) prefetch(ahead[row] + line * kCacheLine);
      }
      Floats columns[4];
      load_transposed(rows, first * sizeof(float), columns);
      LOCKSTEP_UNROLL
      for (int c = 0; c < 4; ++c) store(columns[c], to + (first + c) * kKeyTile);
    }
  }

  template <typename Format>
  void stage_key_lanes(TilePair tiles, int first, float* to) const {
    using Stored = typename Format::Stored;
    if (has_key_lanes()) {
      const auto* now = tiles.now.key_lanes<Stored>(first);
      const auto* next = tiles.next.key_lanes<Stored>(first);
      for (int d = 0, dim = dim_; d < dim; ++d) {
        prefetch(next + d * kKeyPanel);
        store(Format::load(now + d * kKeyPanel), to + d * kKeyTile);
      }
    } else if (!cache_.packed && std::is_same_v<Format, Float32> && dim_ % 4 == 0) {
      transpose(tiles.now.keys + first, tiles.next.keys + first, dim_, to);
    } else {
      widen_and_transpose<Format>(tiles, first, to);
    }
  }

  template <typename Format>
  void widen_and_transpose(TilePair tiles, int first, float* to) const {
    using Stored = typename Format::Stored;
    alignas(kCacheLine) float wide[kLanes * kMaxHeadDim];
    const int pitch = round_up(width_, 4);
    const std::byte* rows[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      prefetch_head(tiles.next.keys[first + i]);
      const auto* key = reinterpret_cast<const Stored*>(tiles.now.keys[first + i]);
      Stored gathered[kMaxHeadDim];
      if (cache_.packed) {
        for (int d = 0; d < dim_; ++d) gathered[d] = key[d * kKeyPanel];
        key = gathered;
      }
      widen<Format>(key, dim_, wide + i * pitch);
      rows[i] = reinterpret_cast<const std::byte*>(wide + i * pitch);
    }
    transpose(rows, nullptr, dim_, to);
  }

  /// Makes words that hold one element from each of two bfloat16 rows.
  HWY_INLINE void interleave(const std::byte* const* rows, float* to) const {
    const auto* even = reinterpret_cast<const uint16_t*>(rows[0]);
    const auto* odd = reinterpret_cast<const uint16_t*>(rows[1]);
    for (int d = 0, dim = dim_; d < dim; d += kLanes) {
      store(from_bits(load_bits(even + d) | hn::ShiftLeft<16>(load_bits(odd + d))),
            to + place_in_sheets(kKeyTile, 0, d));
    }
  }

  const CacheView& cache_;
  const int32_t* table_;
  int first_slot_;
  int head_;
  int dim_;
  int width_;
  int64_t element_bytes_;
};

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
