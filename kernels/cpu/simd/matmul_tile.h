#pragma once

// The inner loop of a matmul of many rows. Each output is one chain of multiply-adds in input
// order, so the shape of the tile that holds it does not change its bits.

#include <utility>

#include "kernels/cpu/simd/grid.h"
#include "kernels/cpu/simd/packed_matrix.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {

inline constexpr int kTileRows = kLanes == 16 ? 12 : kLanes == 8 ? 6 : 4;
/// A tile's activations are words in [steps / kRun, rows, kRun]: one stream, built by plain copies.
inline constexpr int kRun = 8;
inline constexpr int kPrefetchesPerRun = kLanes == 16 ? 4 : 2;

/// A panel's width of sums for each row: float32, or on the grid float64.
struct SumRows {
  std::byte* data = nullptr;
  size_t pitch = 0;
};

/// Where a stack of tiles stands. A kernel moves it on past the tiles that it has done.
struct TileCursor {
  const float* in = nullptr;
  const float* weights = nullptr;  ///< [steps, kPanelWidth]
  int steps = 0;
  SumRows from;
  SumRows to;
  SumRows wanted;  ///< Optional: each tile prefetches the next one's rows of it.
  const std::byte* ahead = nullptr;
  size_t ahead_step = 0;  ///< From one prefetch to the next.
};

template <typename Sum>
HWY_INLINE void prefetch_sums(SumRows rows, int count) {
  LOCKSTEP_UNROLL
  for (int row = 0; row < count; ++row) {
    LOCKSTEP_UNROLL
    for (size_t at = 0; at < kPanelWidth * sizeof(Sum); at += kCacheLine) {
      prefetch(rows.data + row * rows.pitch + at);
    }
  }
}

template <typename Math, int kRows>
HWY_INLINE void add_step(const float* in, const float* weights, Floats (&sums)[kRows][2]) {
  const Floats low = load(weights);
  const Floats high = load(weights + kLanes);
  LOCKSTEP_UNROLL
  for (int row = 0; row < kRows; ++row) {
    const Floats value = splat(in[row * kRun]);
    Math::multiply_add(value, low, sums[row][0]);
    Math::multiply_add(value, high, sums[row][1]);
  }
}

template <typename Math, int kRows>
HWY_INLINE void add_steps(TileCursor& cursor, Floats (&sums)[kRows][2]) {
  const float* in = cursor.in;
  const float* weights = cursor.weights;
  const std::byte* ahead = cursor.ahead;
  const size_t ahead_step = cursor.ahead_step;
  const unsigned steps = cursor.steps;
  for (const float* end = weights + steps / kRun * kRun * kPanelWidth; weights != end;) {
    LOCKSTEP_UNROLL
    for (int i = 0; i < kPrefetchesPerRun; ++i) prefetch(ahead + i * ahead_step);
    LOCKSTEP_UNROLL
    for (int i = 0; i < kRun; ++i) add_step<Math>(in + i, weights + i * kPanelWidth, sums);
    ahead += kPrefetchesPerRun * ahead_step;
    in += kRows * kRun;
    weights += kRun * kPanelWidth;
  }
  if (HWY_UNLIKELY(steps % kRun != 0)) {
    for (size_t i = 0; i < steps % kRun; ++i)
      add_step<Math>(in + i, weights + i * kPanelWidth, sums);
    in += kRows * kRun;
  }
  cursor.in = in;
  cursor.ahead = ahead;
}

HWY_INLINE void add_widened(const float* line, const double* before, double* after) {
  LOCKSTEP_UNROLL
  for (int i = 0; i < kPanelWidth; i += kDoubleLanes) {
    const Doubles wide = hn::PromoteTo(kDoubles, hn::LoadU(kNarrowedDoubles, line + i));
    hn::StoreU(wide + hn::LoadU(kDoubles, before + i), kDoubles, after + i);
  }
}

/// With float32 sums the chains go on from `from`. With float64 they are one unit, added to it.
template <typename Math, typename Sum, int kRows>
void multiply_tiles(TileCursor& cursor, int tiles) {
  constexpr bool kOnGrid = std::is_same_v<Sum, double>;
  SumRows from = cursor.from;
  SumRows to = cursor.to;
  for (; tiles > 0; --tiles) {
    if (cursor.wanted.data != nullptr) {
      cursor.wanted.data += kRows * cursor.wanted.pitch;
      prefetch_sums<Sum>(cursor.wanted, kRows);
    }
    Floats sums[kRows][2];
    LOCKSTEP_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const auto* before = reinterpret_cast<const float*>(from.data);
      sums[row][0] = kOnGrid ? splat(0) : load(before);
      sums[row][1] = kOnGrid ? splat(0) : load(before + kLanes);
      if (!kOnGrid) from.data += from.pitch;
    }
    add_steps<Math>(cursor, sums);
    if constexpr (kOnGrid) {
      // Widening from memory needs no shuffles.
      alignas(kCacheLine) float lines[kRows * kPanelWidth];
      float* rounded = lines;
      forget_origin_anew(rounded);
      LOCKSTEP_UNROLL
      for (int i = 0; i < 2 * kRows; ++i) store(on_grid(sums[i / 2][i % 2]), rounded + i * kLanes);
      forget_origin_anew(rounded);
      LOCKSTEP_UNROLL
      for (int row = 0; row < kRows; ++row, from.data += from.pitch, to.data += to.pitch) {
        add_widened(rounded + row * kPanelWidth, reinterpret_cast<const double*>(from.data),
                    reinterpret_cast<double*>(to.data));
      }
    } else {
      LOCKSTEP_UNROLL
      for (int row = 0; row < kRows; ++row, to.data += to.pitch) {
        store(sums[row][0], reinterpret_cast<float*>(to.data));
        store(sums[row][1], reinterpret_cast<float*>(to.data) + kLanes);
      }
    }
  }
  cursor.from = from;
  cursor.to = to;
}

/// For each row count from 1.
template <typename Math, typename Sum>
inline constexpr auto kTileKernels = []<int... kRow>(std::integer_sequence<int, kRow...>) {
  return std::array{multiply_tiles<Math, Sum, kRow + 1>...};
}(std::make_integer_sequence<int, kTileRows>());

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
