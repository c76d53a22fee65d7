#pragma once

// FP8 weights as cuBLASLt takes them, which our own kernels read too:
//
//     uint8_t codes[outputs][inputs];
//     float scales[groups][outputs];
//     float block_scales[outputs / 128][groups, padded to 4];  // If 128 rows share them.
//
// A group is 128 inputs, or a whole row. `Layout::fp8_rows` tells this from panels.

#include <memory>

#include "kernels/cuda/matrix.h"
#include "kernels/quantized/format.h"

namespace lockstep::cuda {

inline constexpr int kFp8Block = 128;

/// Offsets in bytes.
struct Fp8Rows {
  constexpr bool has_groups() const { return layout.form.group == kFp8Block; }
  constexpr int groups() const { return has_groups() ? layout.inputs / kFp8Block : 1; }
  constexpr size_t code_at(int output, int input) const {
    return static_cast<size_t>(output) * layout.inputs + input;
  }
  constexpr size_t scale_at(int output, int input) const {
    const int group = has_groups() ? input / kFp8Block : 0;
    return code_at(layout.outputs, 0) + sizeof(float) * (group * layout.outputs + output);
  }
  constexpr size_t block_scales_at() const { return scale_at(0, layout.inputs); }

  const quantized::Layout& layout;
};

/// Whether the matrix asks for FP8 activations, and has a form and a shape that allow them.
bool fits_fp8_rows(const MatrixSource& source);
std::unique_ptr<quantized::Weights> load_fp8_rows(const MatrixSource& source, MatrixLoader& loader);

}  // namespace lockstep::cuda
