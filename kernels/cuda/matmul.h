#pragma once

#include <cublasLt.h>

#include <compare>
#include <cstdint>
#include <map>
#include <optional>

#include "core/logger.h"
#include "kernels/cuda/choices.h"
#include "kernels/cuda/queue.h"

namespace lockstep::cuda {

/// Matrix products through cuBLASLt, summed in float32. It chooses once for each shape, and
/// takes a plain kernel of ours where the library offers nothing.
class Matmul {
 public:
  Matmul(const Queue& queue, DType weight_type, Logger log);

  void run(const MatmulArgs& args, const Choices& choices);
  /// The product alone, with dense weights at any address. No dimension is 0.
  void multiply(const Rows& in, const void* weights, const Rows& out, bool accumulate = false);

 private:
  /// All that the choice of algorithm depends on.
  struct Problem {
    int rows = 0;
    int outputs = 0;
    int inputs = 0;
    int64_t in_stride = 0;
    int64_t out_stride = 0;
    DType out_type = DType::float32;
    uint32_t weight_alignment = 0;
    uint32_t in_alignment = 0;
    uint32_t out_alignment = 0;

    auto operator<=>(const Problem&) const = default;
  };

  using Layout = Handle<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

  struct Plan {
    Layout weights;
    Layout in;
    Layout out;
    cublasLtMatmulHeuristicResult_t choice{};
  };

  std::optional<Plan> make_plan(const Problem& problem);

  const Queue& queue_;
  DType weight_type_;
  Logger log_;  ///< Silent after its first warning.
  Handle<cublasLtHandle_t, cublasLtDestroy> library_;
  Handle<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> operation_;
  std::map<Problem, std::optional<Plan>> plans_;
};

}  // namespace lockstep::cuda
