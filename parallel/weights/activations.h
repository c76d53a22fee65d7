#pragma once

#include <utility>

#include "core/arithmetic.h"
#include "core/dtype.h"
#include "kernels/backend.h"

namespace lockstep {

/// Device memory for up to `capacity` rows of activations.
class Activations {
 public:
  /// Rows start on a multiple of `alignment` elements. What ranks sum must be dense.
  Activations(Backend& backend, DType type, int capacity, int width, int alignment = kAlignment)
      : rows_{.dtype = type, .width = width, .stride = round_up(width, alignment)},
        memory_(backend.allocate(capacity * rows_.stride * size_of(type), Memory::device)) {
    rows_.data = memory_.get();
  }

  /// Dense rows, in memory that has room for them.
  Activations(Buffer memory, DType type, int width)
      : rows_{memory.get(), type, 0, width, width}, memory_(std::move(memory)) {}

  Rows first(int count) const {
    Rows rows = rows_;
    rows.count = count;
    return rows;
  }

  /// Packs the rows closer, for a use that needs only `width` of each.
  Rows first(int count, int width) const {
    return {rows_.data, rows_.dtype, count, width, round_up(width, kAlignment)};
  }

 private:
  static constexpr int kAlignment = 16;
  Rows rows_;
  Buffer memory_;
};

inline size_t pitch_of(const Rows& rows) { return rows.stride * size_of(rows.dtype); }

inline Rows rows_in(Rows rows, Range kept) {
  rows.data = static_cast<std::byte*>(rows.data) + kept.first * pitch_of(rows);
  rows.count = kept.count;
  return rows;
}

inline Rows columns(Rows rows, int first, int count) {
  rows.data = static_cast<std::byte*>(rows.data) + first * size_of(rows.dtype);
  rows.width = count;
  return rows;
}

}  // namespace lockstep
