#pragma once

#include <library_types.h>

#include <cstddef>
#include <cstdint>

namespace lockstep::emulator {

/// A column-major matrix, as cuBLASLt describes one.
struct MatrixLayout {
  cudaDataType type = CUDA_R_32F;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t leading = 0;

  size_t element_bytes() const { return type == CUDA_R_32F ? 4 : type == CUDA_R_8F_E4M3 ? 1 : 2; }
  size_t span_bytes() const { return ((columns - 1) * leading + rows) * element_bytes(); }
  bool operator==(const MatrixLayout&) const = default;
};

/// The values of `cublasLtMatmulMatrixScale_t`, which headers before 12.9 lack.
enum class ScaleMode : int32_t { scalar = 0, outer_vector = 3, vector_128 = 4, block_128 = 5 };

/// What multiplies the elements of a matrix in FP8.
struct Scales {
  ScaleMode mode = ScaleMode::scalar;
  const float* data = nullptr;
};

/// `d = alpha * transpose(a) * b + beta * c`, summed in float32. With no beta, c is not read.
struct Gemm {
  float alpha = 1;
  float beta = 0;
  const void* a = nullptr;
  const void* b = nullptr;
  const void* c = nullptr;
  void* d = nullptr;
  MatrixLayout a_layout, b_layout, c_layout, d_layout;
  Scales a_scales, b_scales;
};

void multiply(const Gemm& gemm);

}  // namespace lockstep::emulator
