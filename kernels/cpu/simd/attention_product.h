#pragma once

// The small matrix product behind both halves of attention: queries times keys, and weights times
// values. Each output is one chain in a fixed order, however many rows are computed together.

#include <utility>

#include "core/arithmetic.h"
#include "kernels/cpu/attention_plan.h"
#include "kernels/cpu/simd/formats.h"
#include "kernels/cpu/simd/operands.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {

inline constexpr int kProductRows = kLanes >= 8 ? 6 : 4;
inline constexpr int kMostProductVectors = 4;
/// Operands in scratch memory are cut into sheets of this many columns, so that the distance from
/// row to row is a constant.
inline constexpr int kSheet = kKeyTile;
inline constexpr int kUnrolledSteps = 4;

/// As many sums as the registers hold beside their operands.
constexpr int product_vectors(int rows) {
  return rows * (kMostProductVectors + 1) < kRegisters ? kMostProductVectors : 2;
}

/// Where a row and column are in sheets of `rows`.
constexpr size_t place_in_sheets(size_t rows, size_t row, size_t column) {
  return (column / kSheet * rows + row) * kSheet + column % kSheet;
}

/// `out[rows, columns] (+)= left[rows, depth] * right[depth, columns]`, counted in words.
struct Product {
  const float* left = nullptr;  ///< In one sheet, at the first step of `depth`.
  float* out = nullptr;
  size_t out_pitch = 0;
  int rows = 0;
  Range depth;
  Range columns;  ///< Whole vectors.
  bool resume = false;
};

// A right operand hands out strips of columns, whose `load(k, v)` gives vector v of row k. It is
// told to `read_ahead` once for every `kUnrolledSteps` rows of a strip.

/// A tile in scratch memory, in sheets of `kKeyTile` rows.
struct StagedOperand {
  const float* data = nullptr;

  template <int kVectors>
  HWY_INLINE StagedOperand strip(int column) const {
    return {data + place_in_sheets(kKeyTile, 0, column)};
  }
  HWY_INLINE Floats load(size_t k, int v) const {
    return Float32::load(data + k * kSheet + v * kLanes);
  }
  template <int kVectors>
  HWY_INLINE void read_ahead() {}
};

/// Holds whichever operand has fewer vectors, and takes the other's one by one.
template <typename Math, int kRows, int kVectors, typename Strip>
HWY_INLINE void add_outer_product(const float* left, const Strip& strip, size_t k,
                                  Floats (&sums)[kRows][kVectors]) {
  Floats held[std::min(kRows, kVectors)];
  if constexpr (kRows < kVectors) {
    LOCKSTEP_UNROLL
    for (int row = 0; row < kRows; ++row) held[row] = splat(left[row * kSheet]);
    LOCKSTEP_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats right = strip.load(k, v);
      LOCKSTEP_UNROLL
      for (int row = 0; row < kRows; ++row) Math::multiply_add(held[row], right, sums[row][v]);
    }
  } else {
    LOCKSTEP_UNROLL
    for (int v = 0; v < kVectors; ++v) held[v] = strip.load(k, v);
    LOCKSTEP_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Floats value = splat(left[row * kSheet]);
      LOCKSTEP_UNROLL
      for (int v = 0; v < kVectors; ++v) Math::multiply_add(value, held[v], sums[row][v]);
    }
  }
}

template <typename Math, int kRows, int kVectors, typename Right>
HWY_INLINE void multiply_strip(const Product& product, Right& right, int first_row, int column) {
  const size_t out_pitch = product.out_pitch;
  const float* left = product.left + first_row * kSheet;
  float* out = product.out + first_row * out_pitch + column;
  Floats sums[kRows][kVectors];
  LOCKSTEP_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    const float* from = out + i / kVectors * out_pitch + i % kVectors * kLanes;
    sums[i / kVectors][i % kVectors] = product.resume ? load(from) : splat(0);
  }
  const auto strip = right.template strip<kVectors>(column);
  size_t k = product.depth.first;
  const size_t end = product.depth.end();
  for (; k + kUnrolledSteps <= end; k += kUnrolledSteps, left += kUnrolledSteps) {
    right.template read_ahead<kVectors>();
    LOCKSTEP_UNROLL
    for (int i = 0; i < kUnrolledSteps; ++i) add_outer_product<Math>(left + i, strip, k + i, sums);
  }
  for (; k < end; ++k, ++left) add_outer_product<Math>(left, strip, k, sums);
  forget_origin(out);
  LOCKSTEP_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    store(sums[i / kVectors][i % kVectors], out + i / kVectors * out_pitch + i % kVectors * kLanes);
  }
}

template <typename Math, int kRows, typename Right>
void multiply_rows(const Product& product, Right& shared, int first_row) {
  constexpr int kVectors = product_vectors(kRows);
  Right right = shared;  // A copy can live in registers.
  int column = product.columns.first;
  for (; column + kVectors * kLanes <= product.columns.end(); column += kVectors * kLanes) {
    multiply_strip<Math, kRows, kVectors>(product, right, first_row, column);
  }
  if (kVectors > 2 && column + 2 * kLanes <= product.columns.end()) {
    multiply_strip<Math, kRows, 2>(product, right, first_row, column);
    column += 2 * kLanes;
  }
  if (column < product.columns.end()) {
    multiply_strip<Math, kRows, 1>(product, right, first_row, column);
  }
  shared = right;
}

template <typename Math, typename Right>
void multiply(const Product& product, Right& right) {
  static constexpr auto kByRows = []<int... kRow>(std::integer_sequence<int, kRow...>) {
    return std::array{multiply_rows<Math, kRow + 1, Right>...};
  }(std::make_integer_sequence<int, kProductRows>());
  // Seven rows go better as four and three than as six and one.
  const int height = ceil_div(product.rows, ceil_div(product.rows, kProductRows));
  for (int row = 0; row < product.rows; row += height) {
    kByRows[std::min(height, product.rows - row) - 1](product, right, row);
  }
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
