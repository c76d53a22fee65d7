#pragma once

#include <cstdint>

namespace lockstep {

/// A run of consecutive things: heads, rows, keys or columns. CUDA kernels use it too.
struct Range {
  int first = 0;
  int count = 0;

  /// From `first` up to, but without, `end`.
  static constexpr Range between(int first, int end) {
    return {.first = first, .count = end - first};
  }

  constexpr int end() const { return first + count; }
  /// From heads to the columns that they take, say.
  constexpr Range times(int unit) const { return {.first = first * unit, .count = count * unit}; }
  bool operator==(const Range&) const = default;
};

/// Share number `index` when `total` items are dealt into `shares` even runs.
constexpr Range share_of(int total, int index, int shares) {
  return Range::between(static_cast<int>(int64_t{total} * index / shares),
                        static_cast<int>(int64_t{total} * (index + 1) / shares));
}

}  // namespace lockstep
