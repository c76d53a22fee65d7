#include "tests/cuda_emulator/libraries/fp8_rules.h"

#include <cublasLt.h>

#include "core/arithmetic.h"
#include "tests/cuda_emulator/failure.h"

namespace lockstep::emulator {
namespace {

constexpr auto kUnsupported = CUBLAS_STATUS_NOT_SUPPORTED;
constexpr int64_t kBlock = 128;

int64_t index_of(ScaleMode mode, const MatrixLayout& layout, int64_t row, int64_t column) {
  switch (mode) {
    case ScaleMode::outer_vector:
      return column;
    case ScaleMode::vector_128:
      return row / kBlock * layout.columns + column;
    case ScaleMode::block_128:
      return column / kBlock * round_up(ceil_div(layout.rows, kBlock), 4) + row / kBlock;
    default:
      return 0;
  }
}

}  // namespace

void require_fp8_rules(const std::array<MatrixLayout, 4>& layouts, const Scales& a, const Scales& b,
                       int capability) {
  using enum ScaleMode;
  require(capability >= 89, kUnsupported, "sm_{} has no FP8 arithmetic", capability);
  for (const MatrixLayout& layout : layouts) {
    require((layout.rows | layout.leading) * layout.element_bytes() % 16 == 0, kUnsupported,
            "with FP8, columns of {} that lie {} apart must be multiples of 16 bytes", layout.rows,
            layout.leading);
  }
  if (a.mode == scalar && b.mode == scalar) return;
  require(capability == 90, kUnsupported, "sm_{} has no float32 scales but scalars", capability);
  for (const Scales& scales : {a, b}) {
    require(scales.data != nullptr && reinterpret_cast<uintptr_t>(scales.data) % 16 == 0,
            CUBLAS_STATUS_INVALID_VALUE, "the scales must be set, at a multiple of 16 bytes");
  }
  if (a.mode == outer_vector && b.mode == outer_vector) return;
  const auto fits = [](ScaleMode one, ScaleMode other) {
    return one == vector_128 && (other == vector_128 || other == block_128);
  };
  require(fits(a.mode, b.mode) || fits(b.mode, a.mode), kUnsupported,
          "scale modes {} and {} do not go together", static_cast<int>(a.mode),
          static_cast<int>(b.mode));
  require((layouts[3].rows | layouts[3].columns) % 4 == 0, kUnsupported,
          "with scales by block, D must be a multiple of 4 x 4, and not {} x {}", layouts[3].rows,
          layouts[3].columns);
}

size_t scale_count(const Scales& scales, const MatrixLayout& layout) {
  if (scales.data == nullptr) return 0;
  const int64_t count = index_of(scales.mode, layout, layout.rows - 1, layout.columns - 1) + 1;
  return scales.mode == ScaleMode::block_128 ? round_up(count, 4) : count;
}

float scale_of(const Scales& scales, const MatrixLayout& layout, int64_t row, int64_t column) {
  return scales.data != nullptr ? scales.data[index_of(scales.mode, layout, row, column)] : 1;
}

}  // namespace lockstep::emulator
