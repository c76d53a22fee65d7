#include "kernels/cuda/matmul.h"

#include <bit>
#include <utility>

#include "core/dtype.h"
#include "core/fail.h"
#include "kernels/cuda/matrix.h"
#include "kernels/cuda/operations.h"

// cuBLASLt is column-major, so it sees every matrix transposed: out' = transpose(weights') * in'.

namespace lockstep::cuda {
namespace {

void check_blas(cublasStatus_t status, const char* call) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("{} failed: {}", call, cublasLtGetStatusString(status));
}

cudaDataType blas_type(DType type) {
  if (type == DType::float32) return CUDA_R_32F;
  return type == DType::float16 ? CUDA_R_16F : CUDA_R_16BF;
}

/// Of every row, in bytes and up to 256. The heuristics never see the pointers.
uint32_t alignment_of(const void* data, int64_t stride, DType type) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(data) | stride * size_of(type) | 256;
  return 1U << std::countr_zero(bits);
}

cublasLtMatrixLayout_t make_layout(DType type, int width, int count, int64_t stride) {
  cublasLtMatrixLayout_t layout = nullptr;
  check_blas(cublasLtMatrixLayoutCreate(&layout, blas_type(type), width, count, stride),
             "cublasLtMatrixLayoutCreate");
  return layout;
}

class Preference {
 public:
  Preference() {
    cublasLtMatmulPreference_t made = nullptr;
    check_blas(cublasLtMatmulPreferenceCreate(&made), "cublasLtMatmulPreferenceCreate");
    handle_.reset(made);
  }

  cublasLtMatmulPreference_t get() const { return handle_.get(); }

  template <typename T>
  void set(cublasLtMatmulPreferenceAttributes_t name, std::type_identity_t<T> value) {
    check_blas(cublasLtMatmulPreferenceSetAttribute(get(), name, &value, sizeof(value)),
               "cublasLtMatmulPreferenceSetAttribute");
  }

 private:
  Handle<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> handle_;
};

}  // namespace

Matmul::Matmul(const Queue& queue, DType weight_type, Logger log)
    : queue_(queue), weight_type_(weight_type), log_(std::move(log)) {
  cublasLtHandle_t library = nullptr;
  check_blas(cublasLtCreate(&library), "cublasLtCreate");
  library_.reset(library);

  cublasLtMatmulDesc_t operation = nullptr;
  check_blas(cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F),
             "cublasLtMatmulDescCreate");
  operation_.reset(operation);
  const int32_t transpose = CUBLAS_OP_T;
  check_blas(cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_TRANSA, &transpose,
                                            sizeof(transpose)),
             "cublasLtMatmulDescSetAttribute");
}

void Matmul::run(const MatmulArgs& args, const Choices& choices) {
  if (args.out.count == 0 || args.out.width == 0) return;
  // The library's bias epilogue would not take float32 beside a 16-bit result.
  const bool filled = args.bias != nullptr || (args.in.width == 0 && !args.accumulate);
  if (filled) fill_rows(args.out, args.bias, queue_);
  if (args.in.width > 0) {
    const void* weights = static_cast<const DeviceMatrix&>(*args.weight).data.get();
    const bool adds = filled || args.accumulate;
    choices.run(Operation::product, args.out.count, [&](Implementation which) {
      if (which == Implementation::cublaslt) {
        multiply(args.in, weights, args.out, adds);
      } else {
        plain_product(args.in, weights, args.out, adds, queue_);
      }
      return true;
    });
  }
  if (args.softcap > 0) soft_cap(args.out, args.softcap, queue_);
}

void Matmul::multiply(const Rows& in, const void* weights, const Rows& out, bool accumulate) {
  const Problem problem{.rows = out.count,
                        .outputs = out.width,
                        .inputs = in.width,
                        .in_stride = in.stride,
                        .out_stride = out.stride,
                        .out_type = out.dtype,
                        .weight_alignment = alignment_of(weights, in.width, weight_type_),
                        .in_alignment = alignment_of(in.data, in.stride, in.dtype),
                        .out_alignment = alignment_of(out.data, out.stride, out.dtype)};
  auto found = plans_.find(problem);
  if (found == plans_.end()) found = plans_.emplace(problem, make_plan(problem)).first;
  if (!found->second) return plain_product(in, weights, out, accumulate, queue_);
  const Plan& plan = *found->second;

  const float alpha = 1;
  const float beta = accumulate ? 1 : 0;
  const Buffer workspace = queue_.scratch(queue_.scratch_bytes());
  check_blas(
      cublasLtMatmul(library_.get(), operation_.get(), &alpha, weights, plan.weights.get(), in.data,
                     plan.in.get(), &beta, out.data, plan.out.get(), out.data, plan.out.get(),
                     &plan.choice.algo, workspace.get(), queue_.scratch_bytes(), queue_.stream()),
      "cublasLtMatmul");
}

std::optional<Matmul::Plan> Matmul::make_plan(const Problem& problem) {
  Plan plan{
      .weights = Layout(make_layout(weight_type_, problem.inputs, problem.outputs, problem.inputs)),
      .in = Layout(make_layout(weight_type_, problem.inputs, problem.rows, problem.in_stride)),
      .out =
          Layout(make_layout(problem.out_type, problem.outputs, problem.rows, problem.out_stride))};

  Preference preference;
  preference.set<uint64_t>(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, queue_.scratch_bytes());
  // The other ways to split a sum round its parts to the output's type.
  preference.set<uint32_t>(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                           CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  preference.set<uint32_t>(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, problem.weight_alignment);
  preference.set<uint32_t>(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem.in_alignment);
  preference.set<uint32_t>(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, problem.out_alignment);
  preference.set<uint32_t>(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, problem.out_alignment);

  int found = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      library_.get(), operation_.get(), plan.weights.get(), plan.in.get(), plan.out.get(),
      plan.out.get(), preference.get(), 1, &plan.choice, &found);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED) check_blas(status, "cublasLtMatmulAlgoGetHeuristic");
  const bool offered = status == CUBLAS_STATUS_SUCCESS && found > 0;
  if (offered && plan.choice.state == CUBLAS_STATUS_SUCCESS) return plan;
  std::exchange(log_, {}).warn(
      "cuBLASLt cannot multiply {} rows of {} by weights of {} x {} into {}, so such products take "
      "a slower kernel",
      problem.rows, name_of(weight_type_), problem.outputs, problem.inputs,
      name_of(problem.out_type));
  return std::nullopt;
}

}  // namespace lockstep::cuda
