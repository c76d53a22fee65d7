#include "tests/cuda_emulator/libraries/gemm.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "core/arithmetic.h"
#include "tests/cuda_emulator/half.h"
#include "tests/cuda_emulator/libraries/fp8_rules.h"

namespace lockstep::emulator {
namespace {

constexpr int kChains = 16;

void load(const void* data, cudaDataType type, int64_t first, int64_t count, float* to) {
  const auto* halves = static_cast<const uint16_t*>(data) + first;
  if (type == CUDA_R_16F) {
    for (int64_t i = 0; i < count; ++i) to[i] = widen<HalfType::float16>(halves[i]);
  } else if (type == CUDA_R_16BF) {
    for (int64_t i = 0; i < count; ++i) to[i] = widen<HalfType::bfloat16>(halves[i]);
  } else {
    std::copy_n(static_cast<const float*>(data) + first, count, to);
  }
}

/// A column of A or B, times its scales.
void load_column(const void* data, const MatrixLayout& layout, const Scales& scales, int64_t column,
                 float* to) {
  const int64_t first = column * layout.leading;
  if (layout.type != CUDA_R_8F_E4M3) return load(data, layout.type, first, layout.rows, to);
  const auto* codes = static_cast<const __nv_fp8_e4m3*>(data) + first;
  for (int64_t i = 0; i < layout.rows; ++i)
    to[i] = static_cast<float>(codes[i]) * scale_of(scales, layout, i, column);
}

void store(void* data, cudaDataType type, int64_t index, float value) {
  if (type == CUDA_R_16F) {
    static_cast<__half*>(data)[index] = __float2half_rn(value);
  } else if (type == CUDA_R_16BF) {
    static_cast<__nv_bfloat16*>(data)[index] = __float2bfloat16_rn(value);
  } else {
    static_cast<float*>(data)[index] = value;
  }
}

/// The chains start at input `first`, and go round.
float dot(const float* a, const float* b, int64_t padded_count, int64_t first) {
  float chains[kChains] = {};
  for (const auto& [begin, end] : {std::pair(first, padded_count), std::pair(int64_t{0}, first)}) {
    for (int64_t i = begin; i < end; i += kChains) {
      for (int j = 0; j < kChains; ++j) chains[j] += a[i + j] * b[i + j];
    }
  }
  return std::reduce(chains, chains + kChains);
}

}  // namespace

void multiply(const Gemm& gemm) {
  const int64_t depth = gemm.a_layout.rows;
  const int64_t padded = round_up(depth, kChains);
  // The library picks its order of summation by shape.
  const int64_t first = (gemm.d_layout.rows / kChains + gemm.d_layout.columns) * kChains %
                        std::max<int64_t>(padded, 1);
  std::vector<float> a(padded);
  std::vector<float> b(padded * gemm.d_layout.columns);
  for (int64_t n = 0; n < gemm.d_layout.columns; ++n) {
    load_column(gemm.b, gemm.b_layout, gemm.b_scales, n, &b[n * padded]);
  }
  for (int64_t m = 0; m < gemm.d_layout.rows; ++m) {
    load_column(gemm.a, gemm.a_layout, gemm.a_scales, m, a.data());
    for (int64_t n = 0; n < gemm.d_layout.columns; ++n) {
      float c = 0;
      if (gemm.beta != 0) load(gemm.c, gemm.c_layout.type, n * gemm.c_layout.leading + m, 1, &c);
      store(gemm.d, gemm.d_layout.type, n * gemm.d_layout.leading + m,
            gemm.alpha * dot(a.data(), &b[n * padded], padded, first) + gemm.beta * c);
    }
  }
}

}  // namespace lockstep::emulator
