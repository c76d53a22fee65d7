#pragma once

#include <cublasLt.h>

#include <compare>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>

#include "core/logger.h"
#include "kernels/cuda/choices.h"
#include "kernels/cuda/queue.h"

namespace lockstep::cuda {

/// Which FP8 codes share a scale. A group is 128 inputs of a row, and a block is that of 128 rows.
enum class Fp8Scales {
  none,
  by_row,    ///< [rows], of the weights and of the activations alike.
  by_group,  ///< [groups, rows], likewise.
  by_block   ///< The weights have [rows / 128, groups padded to 4], and the activations by group.
};

/// `out = in * transpose(weights)`, with dense weights of the type of `in`. No dimension is 0.
struct LibraryProduct {
  Rows in;
  const void* weights = nullptr;
  Rows out;
  Fp8Scales scales = Fp8Scales::none;
  const float* in_scales = nullptr;
  const float* weight_scales = nullptr;
};

/// Does the rest of `args` around `product`, which is told whether to add to `out`, and is not
/// called if there are no inputs.
void with_bias_and_cap(const MatmulArgs& args, const Queue& queue,
                       const std::function<void(bool adds)>& product);

/// Matrix products through cuBLASLt, summed in float32. It chooses once for each shape, and
/// takes a plain kernel of ours where the library offers nothing.
class Matmul {
 public:
  Matmul(const Queue& queue, Logger log);

  void run(const MatmulArgs& args, const Choices& choices);
  /// The product alone, with dense weights at any address. No dimension is 0.
  void multiply(const Rows& in, const void* weights, const Rows& out, bool accumulate = false);

  /// Whether this GPU and this library multiply FP8 with such scales.
  bool has_fp8(Fp8Scales scales) const;
  bool offers(const LibraryProduct& product) { return plan_for(product) != nullptr; }
  /// Only for one that it offers. The product is multiplied by `factor`.
  void multiply(const LibraryProduct& product, float factor, bool accumulate);

 private:
  /// All that the choice of algorithm depends on.
  struct Problem {
    int rows = 0;
    int outputs = 0;
    int inputs = 0;
    int64_t in_stride = 0;
    int64_t out_stride = 0;
    DType in_type = DType::float32;
    DType out_type = DType::float32;
    Fp8Scales scales = Fp8Scales::none;
    uint32_t weight_alignment = 0;
    uint32_t in_alignment = 0;
    uint32_t out_alignment = 0;

    auto operator<=>(const Problem&) const = default;
  };

  using Layout = Handle<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

  struct Plan {
    Handle<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> operation;
    Layout weights;
    Layout in;
    Layout out;
    cublasLtMatmulHeuristicResult_t choice{};
  };

  /// Null if the library has no algorithm.
  const Plan* plan_for(const LibraryProduct& product);
  std::optional<Plan> make_plan(const Problem& problem, const LibraryProduct& product);

  const Queue& queue_;
  int capability_;
  Logger log_;  ///< Silent after its first warning.
  Handle<cublasLtHandle_t, cublasLtDestroy> library_;
  std::map<Problem, std::optional<Plan>> plans_;
};

}  // namespace lockstep::cuda
