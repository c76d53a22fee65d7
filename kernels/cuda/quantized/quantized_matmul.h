#pragma once

#include <memory>

#include "kernels/cuda/matmul.h"
#include "kernels/cuda/matrix.h"
#include "kernels/quantized/format.h"

namespace lockstep::cuda {

/// Products with quantised weights, by whichever implementation is chosen.
class QuantizedMatmul {
 public:
  QuantizedMatmul(const Queue& queue, Matmul& library) : queue_(queue), library_(library) {}

  /// This also takes the scratch memory for the matrix's products, so that it counts before the
  /// cache is sized. That memory may move, so no graph may have been recorded.
  std::unique_ptr<Matrix> pack(const MatrixSource& source, MatrixLoader& loader);
  void run(const MatmulArgs& args, const Choices& choices);

 private:
  // The first two return false, with nothing queued, if they do not take the arguments.
  bool multiply_unpacked(const MatmulArgs& args);
  bool multiply_fp8(const MatmulArgs& args, const Choices& choices);
  void multiply_plainly(const MatmulArgs& args);

  const Queue& queue_;
  Matmul& library_;
  Buffer scratch_;  ///< For unpacked weights, or activations in FP8.
  size_t scratch_bytes_ = 0;
};

}  // namespace lockstep::cuda
