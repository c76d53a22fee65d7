#include "kernels/cuda/cudnn/headers.h"

#ifdef LOCKSTEP_HAS_CUDNN

#include "kernels/cuda/cudnn/graph.h"

#include <string>

#include "core/fail.h"
#include "kernels/cuda/optional_library.h"

namespace lockstep::cuda::cudnn {
namespace {

constexpr const char* kLibrary = "libcudnn.so.9";

template <typename Function>
Function* require_function(const char* name) {
  void* found = find_function(kLibrary, name);
  if (found == nullptr) fail("{} is not installed, or lacks {}", kLibrary, name);
  return reinterpret_cast<Function*>(found);
}

#define CUDNN(name)                                                        \
  ([] {                                                                    \
    static auto* const function = require_function<decltype(name)>(#name); \
    return function;                                                       \
  }())

void check(cudnnStatus_t status) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  std::array<char, 256> detail{};
  CUDNN(cudnnGetLastErrorString)(detail.data(), detail.size());
  fail("cuDNN says {} {}", CUDNN(cudnnGetErrorString)(status), detail.data());
}

/// A descriptor whose attributes are being set.
class Draft {
 public:
  explicit Draft(cudnnBackendDescriptorType_t type) {
    cudnnBackendDescriptor_t made = nullptr;
    check(CUDNN(cudnnBackendCreateDescriptor)(type, &made));
    descriptor_ = Descriptor(made, CUDNN(cudnnBackendDestroyDescriptor));
  }

  template <typename T>
  Draft& set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, const T& value) {
    return set(name, type, 1, static_cast<const void*>(&value));
  }
  Draft& set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, int64_t count,
             const void* values) {
    check(CUDNN(cudnnBackendSetAttribute)(descriptor_.get(), name, type, count, values));
    return *this;
  }
  /// A null one is left unset.
  Draft& set(cudnnBackendAttributeName_t name, const Descriptor& other) {
    return other ? set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, other.get()) : *this;
  }

  const Descriptor& unfinished() const { return descriptor_; }
  Descriptor finish() const {
    check(CUDNN(cudnnBackendFinalize)(descriptor_.get()));
    return descriptor_;
  }

 private:
  Descriptor descriptor_;
};

/// The heuristic's choices, the best first.
std::vector<Descriptor> engines_for(const Descriptor& heuristic) {
  constexpr int kMost = 8;
  std::vector<Descriptor> engines;
  std::array<void*, kMost> handles{};
  for (void*& handle : handles)
    handle = engines.emplace_back(Draft(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR).unfinished()).get();
  int64_t found = 0;
  check(CUDNN(cudnnBackendGetAttribute)(heuristic.get(), CUDNN_ATTR_ENGINEHEUR_RESULTS,
                                        CUDNN_TYPE_BACKEND_DESCRIPTOR, kMost, &found,
                                        static_cast<void*>(handles.data())));
  if (found < kMost) engines.resize(found);
  return engines;
}

}  // namespace

size_t version() {
  return find_function(kLibrary, "cudnnGetVersion") != nullptr ? CUDNN(cudnnGetVersion)() : 0;
}

Context make_context(cudaStream_t stream) {
  cudnnHandle_t made = nullptr;
  check(CUDNN(cudnnCreate)(&made));
  Context context(made, CUDNN(cudnnDestroy));
  check(CUDNN(cudnnSetStream)(made, stream));
  return context;
}

Tensor Graph::add_tensor(Kind kind, cudnnDataType_t type, const Shape& shape, const Shape& strides,
                         const Tensor& offsets) {
  const int64_t id = ++tensors_;
  if (kind != Kind::inner) argument_ids_.push_back(id);
  parts_.push_back(Draft(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
                       .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, type)
                       .set(CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, 4, shape.data())
                       .set(CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, 4, strides.data())
                       .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, id)
                       .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, int64_t{16})
                       .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, kind == Kind::inner)
                       .set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, kind == Kind::scalar)
                       .set(CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC, offsets.descriptor)
                       .finish());
  return {parts_.back(), shape};
}

Tensor Graph::argument(cudnnDataType_t type, const Shape& shape, const Shape& strides,
                       const Tensor& offsets) {
  return add_tensor(Kind::argument, type, shape, strides, offsets);
}

Tensor Graph::scalar() {
  return add_tensor(Kind::scalar, CUDNN_DATA_FLOAT, {1, 1, 1, 1}, {1, 1, 1, 1});
}

Tensor Graph::inner(cudnnDataType_t type, const Shape& shape, bool transposed) {
  const int64_t matrix = shape[2] * shape[3];
  return add_tensor(
      Kind::inner, type, shape,
      {shape[1] * matrix, matrix, transposed ? 1 : shape[3], transposed ? shape[2] : 1});
}

void Graph::load_pages(const Tensor& pool, const Tensor& table, const Tensor& lengths,
                       const Tensor& out) {
  parts_.push_back(Draft(CUDNN_BACKEND_OPERATION_PAGED_CACHE_LOAD_DESCRIPTOR)
                       .set(CUDNN_ATTR_OPERATION_PAGED_CACHE_LOAD_CONTAINER_DESC, pool.descriptor)
                       .set(CUDNN_ATTR_OPERATION_PAGED_CACHE_LOAD_PAGE_TABLE_DESC, table.descriptor)
                       .set(CUDNN_ATTR_OPERATION_PAGED_CACHE_LOAD_SEQUENCE_DESC, lengths.descriptor)
                       .set(CUDNN_ATTR_OPERATION_PAGED_CACHE_LOAD_YDESC, out.descriptor)
                       .finish());
  operations_.push_back(parts_.back().get());
}

void Graph::multiply(const Tensor& a, const Tensor& b, const Tensor& out, const Tensor& rows,
                     const Tensor& columns, const Tensor& inner) {
  parts_.push_back(Draft(CUDNN_BACKEND_MATMUL_DESCRIPTOR)
                       .set(CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
                       .finish());
  parts_.push_back(Draft(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)
                       .set(CUDNN_ATTR_OPERATION_MATMUL_DESC, parts_.back())
                       .set(CUDNN_ATTR_OPERATION_MATMUL_ADESC, a.descriptor)
                       .set(CUDNN_ATTR_OPERATION_MATMUL_BDESC, b.descriptor)
                       .set(CUDNN_ATTR_OPERATION_MATMUL_CDESC, out.descriptor)
                       .set(CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC, rows.descriptor)
                       .set(CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC, columns.descriptor)
                       .set(CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC, inner.descriptor)
                       .finish());
  operations_.push_back(parts_.back().get());
}

Tensor Graph::pointwise(cudnnPointwiseMode_t mode, std::initializer_list<Tensor> inputs,
                        cudnnDataType_t type, cudnnDataType_t math, int64_t axis) {
  constexpr std::array kInputs = {CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
                                  CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
                                  CUDNN_ATTR_OPERATION_POINTWISE_TDESC};
  Tensor out = inner(type, inputs.begin()->shape);
  Draft how(CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
  how.set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, mode)
      .set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, math);
  if (axis >= 0) how.set(CUDNN_ATTR_POINTWISE_AXIS, CUDNN_TYPE_INT64, axis);
  parts_.push_back(how.finish());
  Draft operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
  operation.set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, parts_.back())
      .set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, out.descriptor);
  for (size_t i = 0; const Tensor& input : inputs) operation.set(kInputs.at(i++), input.descriptor);
  operations_.push_back(parts_.emplace_back(operation.finish()).get());
  return out;
}

Tensor Graph::reduce_rows(cudnnReduceTensorOp_t how, const Tensor& in) {
  Tensor out = inner(CUDNN_DATA_FLOAT, {in.shape[0], in.shape[1], in.shape[2], 1});
  parts_.push_back(Draft(CUDNN_BACKEND_REDUCTION_DESCRIPTOR)
                       .set(CUDNN_ATTR_REDUCTION_OPERATOR, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, how)
                       .set(CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
                       .finish());
  parts_.push_back(Draft(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR)
                       .set(CUDNN_ATTR_OPERATION_REDUCTION_DESC, parts_.back())
                       .set(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, in.descriptor)
                       .set(CUDNN_ATTR_OPERATION_REDUCTION_YDESC, out.descriptor)
                       .finish());
  operations_.push_back(parts_.back().get());
  return out;
}

void Graph::compile(const Context& context) {
  parts_.push_back(Draft(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
                       .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, context.get())
                       .set(CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR,
                            std::ssize(operations_), static_cast<void*>(operations_.data()))
                       .finish());
  parts_.push_back(Draft(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
                       .set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, parts_.back())
                       .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, CUDNN_HEUR_MODE_A)
                       .finish());
  std::string refusal = "cuDNN has no engine for it";
  for (const Descriptor& engine : engines_for(parts_.back())) {
    try {
      plan_ = Draft(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
                  .set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, context.get())
                  .set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, engine)
                  .finish();
    } catch (const Error& error) {
      refusal = error.what();
      continue;
    }
    parts_.push_back(engine);
    int64_t count = 0;
    return check(CUDNN(cudnnBackendGetAttribute)(plan_.get(),
                                                 CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
                                                 CUDNN_TYPE_INT64, 1, &count, &workspace_bytes_));
  }
  fail("{}", refusal);
}

void Graph::run(const Context& context, const std::vector<const void*>& addresses,
                void* workspace) const {
  const Descriptor pack =
      Draft(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
          .set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, std::ssize(argument_ids_),
               argument_ids_.data())
          .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, std::ssize(addresses),
               static_cast<const void*>(addresses.data()))
          .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, workspace)
          .finish();
  check(CUDNN(cudnnBackendExecute)(context.get(), plan_.get(), pack.get()));
}

}  // namespace lockstep::cuda::cudnn

#endif
