#pragma once

// What cuBLASLt's manual asks of a matmul in FP8, and where it finds the scales.

#include <array>
#include <cstddef>
#include <cstdint>

#include "tests/cuda_emulator/libraries/gemm.h"

namespace lockstep::emulator {

/// The layouts are those of A, B, C and D. Throws if the library would not take them on this chip.
void require_fp8_rules(const std::array<MatrixLayout, 4>& layouts, const Scales& a, const Scales& b,
                       int capability);

/// Of A or B, whose columns are the vectors that are multiplied.
size_t scale_count(const Scales& scales, const MatrixLayout& layout);
float scale_of(const Scales& scales, const MatrixLayout& layout, int64_t row, int64_t column);

}  // namespace lockstep::emulator
