#pragma once

// Inputs at a model's real sizes, which are too large to draw one by one or to hold as doubles.

#include <cstdint>

#include "kernels/check/workbench.h"

namespace lockstep::trials {

/// No tile's size is a multiple of it.
inline constexpr int kPeriod = 7;

/// Rows that repeat after `kPeriod`. Their numbers are 0 and a few powers of two up to 2, of either
/// sign, which lose nothing if they are scaled and rounded to FP8. The largest differs among rows,
/// and among runs of 128, so a scale from the wrong place shows.
Rows repeating_rows(Workbench& bench, int64_t seed, DType type, int count, int width);

/// `count` numbers in [-1, 1), on the host.
std::vector<std::byte> noise_bytes(int64_t seed, DType type, size_t count);

/// Gives `shape` readers, for weights whose products with such rows are of about their size. FP8
/// with groups has a scale for each square block, as in most checkpoints, unless `by_row`.
MatrixSource made_up_matrix(MatrixSource shape, int64_t seed, DType type, bool by_row = false);

}  // namespace lockstep::trials
