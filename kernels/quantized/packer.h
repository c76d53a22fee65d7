#pragma once

#include <cstddef>

#include "kernels/quantized/format.h"

namespace lockstep::quantized {

/// Writes `count` panels to host memory, reading one at a time. Rows that are not yet quantised
/// come as `type`. A row with an FP8 code that is NaN becomes all NaN, so kernels need not look.
/// Throws for an FP8 scale of 256 or more, which the CPU could not apply.
void pack_panels(const MatrixSource& source, DType type, int first_panel, int count, std::byte* to);

}  // namespace lockstep::quantized
