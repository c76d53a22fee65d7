#pragma once

#include <cstddef>

#include "kernels/quantized/format.h"

namespace lockstep::quantized {

/// Writes `count` panels to host memory, reading one at a time. Rows that are not yet quantised
/// come as `type`. A row with an FP8 code that is NaN becomes all NaN, so kernels need not look.
void pack_panels(const MatrixSource& source, DType type, int first_panel, int count, std::byte* to);

/// Reorders each block of a panel of 8-bit codes to be [inputs, rows].
void order_by_input(const Layout& layout, std::byte* panel);

}  // namespace lockstep::quantized
