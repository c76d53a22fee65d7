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
/// The most rows of a tile that decodes its own weights, which takes registers.
inline constexpr int kDecodingRows = 8;
inline constexpr int kPrefetchesPerRun = kLanes == 16 ? 4 : 2;

/// A panel's width of sums for each row: float32, or on the grid float64.
struct SumRows {
  std::byte* data = nullptr;
  size_t pitch = 0;
};

/// Where a stack of tiles stands. A kernel moves it on past the tiles that it has done.
struct TileCursor {
  const float* in = nullptr;
  const float* weights = nullptr;  ///< Staged, as [steps, kPanelWidth].
  // In their place, for a tile that decodes them.
  const std::byte* blocks = nullptr;
  const Escape* escapes = nullptr;
  float shrinkage = 1;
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
HWY_INLINE void add_step(const float* in, Floats low, Floats high, Floats (&sums)[kRows][2]) {
  LOCKSTEP_UNROLL
  for (int row = 0; row < kRows; ++row) {
    const Floats value = splat(in[row * kRun]);
    Math::multiply_add(value, low, sums[row][0]);
    Math::multiply_add(value, high, sums[row][1]);
  }
}

HWY_INLINE void prefetch_for_run(const std::byte*& ahead, size_t step) {
  LOCKSTEP_UNROLL
  for (int i = 0; i < kPrefetchesPerRun; ++i) prefetch(ahead + i * step);
  ahead += kPrefetchesPerRun * step;
}

/// A tile's steps, over weights that `stage_blocks` wrote.
template <typename Math>
struct StagedSteps {
  template <int kRows>
  static HWY_INLINE void add(TileCursor& cursor, Floats (&sums)[kRows][2]) {
    const float* in = cursor.in;
    const float* weights = cursor.weights;
    const std::byte* ahead = cursor.ahead;
    const size_t ahead_step = cursor.ahead_step;
    const unsigned steps = cursor.steps;
    const auto step = [&](size_t i) LOCKSTEP_INLINE_LAMBDA {
      const float* line = weights + i * kPanelWidth;
      add_step<Math>(in + i, load(line), load(line + kLanes), sums);
    };
    for (const float* end = weights + steps / kRun * kRun * kPanelWidth; weights != end;) {
      prefetch_for_run(ahead, ahead_step);
      LOCKSTEP_UNROLL
      for (int i = 0; i < kRun; ++i) step(i);
      in += kRows * kRun;
      weights += kRun * kPanelWidth;
    }
    if (HWY_UNLIKELY(steps % kRun != 0)) {
      for (size_t i = 0; i < steps % kRun; ++i) step(i);
      in += kRows * kRun;
    }
    cursor.in = in;
    cursor.ahead = ahead;
  }
};

/// A tile's steps, in whole runs, over weights as the matrix keeps them.
template <typename Blocks>
struct DecodingSteps {
  template <int kRows>
  static HWY_INLINE void add(TileCursor& cursor, Floats (&sums)[kRows][2]) {
    const float* in = cursor.in;
    const std::byte* block = cursor.blocks;
    const std::byte* ahead = cursor.ahead;
    const size_t ahead_step = cursor.ahead_step;
    const Floats shrinkage = splat(cursor.shrinkage);
    for (const float* end = in + cursor.steps * kRows; in != end; in += kRows * kRun) {
      prefetch_for_run(ahead, ahead_step);
      LOCKSTEP_UNROLL
      for (int first = 0; first < kRun; first += kBlockSteps, block += Blocks::kBytes) {
        read_enlarged<FloatMath, Blocks>(
            block, cursor.escapes, shrinkage,
            [&](int step, Floats low, Floats high) LOCKSTEP_INLINE_LAMBDA {
              add_step<FloatMath>(in + first + step, low, high, sums);
            });
      }
    }
    cursor.in = in;
    cursor.ahead = ahead;
  }
};

HWY_INLINE void add_widened(const float* line, const double* before, double* after) {
  LOCKSTEP_UNROLL
  for (int i = 0; i < kPanelWidth; i += kDoubleLanes) {
    const Doubles wide = hn::PromoteTo(kDoubles, hn::LoadU(kNarrowedDoubles, line + i));
    hn::StoreU(wide + hn::LoadU(kDoubles, before + i), kDoubles, after + i);
  }
}

/// With float32 sums the chains go on from `from`. With float64 they are one unit, added to it.
template <typename Steps, typename Sum, int kRows>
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
    Steps::add(cursor, sums);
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

using TileKernel = void (*)(TileCursor&, int tiles);

/// For each row count from `kLeast` to `kMost`.
template <typename Steps, typename Sum, int kLeast, int kMost>
TileKernel tile_kernel(int rows) {
  static constexpr auto kKernels = []<int... kRow>(std::integer_sequence<int, kRow...>) {
    return std::array{multiply_tiles<Steps, Sum, kLeast + kRow>...};
  }(std::make_integer_sequence<int, kMost - kLeast + 1>());
  return kKernels[rows - kLeast];
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
