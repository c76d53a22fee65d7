#pragma once

// cuDNN's graph API, loaded on first use. Every call throws if the library refuses it.

#include <array>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <vector>

#include "kernels/cuda/cudnn/headers.h"

namespace lockstep::cuda::cudnn {

/// Such as 91900, or 0 if the library is not installed.
size_t version();

using Descriptor = std::shared_ptr<void>;
using Context = std::shared_ptr<cudnnContext>;
using Shape = std::array<int64_t, 4>;

Context make_context(cudaStream_t stream);

struct Tensor {
  Descriptor descriptor;
  Shape shape{};
};

/// A graph of operations, which is built, compiled once, and then run.
class Graph {
 public:
  /// In device memory, whose address `run` is given. Item b of a ragged one starts at `offsets[b]`.
  Tensor argument(cudnnDataType_t type, const Shape& shape, const Shape& strides,
                  const Tensor& offsets = {});
  /// A float32 on the host, whose address `run` is given too.
  Tensor scalar();
  /// One that the library never writes to memory.
  Tensor inner(cudnnDataType_t type, const Shape& shape, bool transposed = false);

  void load_pages(const Tensor& pool, const Tensor& table, const Tensor& lengths,
                  const Tensor& out);
  /// Each item's rows, and its columns or else its inner dimension, may be cut short.
  void multiply(const Tensor& a, const Tensor& b, const Tensor& out, const Tensor& rows,
                const Tensor& columns, const Tensor& inner);
  /// It has the shape of its first input, and computes in `math`.
  Tensor pointwise(cudnnPointwiseMode_t mode, std::initializer_list<Tensor> inputs,
                   cudnnDataType_t type = CUDNN_DATA_FLOAT, cudnnDataType_t math = CUDNN_DATA_FLOAT,
                   int64_t axis = -1);
  Tensor reduce_rows(cudnnReduceTensorOp_t how, const Tensor& in);

  void compile(const Context& context);
  size_t workspace_bytes() const { return workspace_bytes_; }
  /// With an address for each argument and scalar, in the order in which they were made.
  void run(const Context& context, const std::vector<const void*>& addresses,
           void* workspace) const;

 private:
  enum class Kind { argument, scalar, inner };

  Tensor add_tensor(Kind kind, cudnnDataType_t type, const Shape& shape, const Shape& strides,
                    const Tensor& offsets = {});

  std::vector<Descriptor> parts_;  ///< All that the plan may refer to.
  std::vector<void*> operations_;
  std::vector<int64_t> argument_ids_;
  int64_t tensors_ = 0;
  Descriptor plan_;
  int64_t workspace_bytes_ = 0;
};

}  // namespace lockstep::cuda::cudnn
