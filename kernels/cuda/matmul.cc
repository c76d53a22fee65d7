#include "kernels/cuda/matmul.h"

#include <algorithm>
#include <bit>
#include <type_traits>
#include <utility>

#include "core/dtype.h"
#include "core/fail.h"
#include "kernels/cuda/devices.h"
#include "kernels/cuda/matrix.h"
#include "kernels/cuda/operations.h"

// cuBLASLt is column-major, so it sees every matrix transposed: out' = transpose(weights') * in'.

namespace lockstep::cuda {
namespace {

/// The first version with FP8 scales other than one for a whole matrix.
constexpr size_t kScaleModesVersion = 120900;

void check_blas(cublasStatus_t status, const char* call) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("{} failed: {}", call, cublasLtGetStatusString(status));
}

cudaDataType blas_type(DType type) {
  if (type == DType::float32) return CUDA_R_32F;
  if (type == DType::fp8_e4m3) return CUDA_R_8F_E4M3;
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

template <typename T>
void set(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t name,
         std::type_identity_t<T> value) {
  check_blas(
      cublasLtMatmulDescSetAttribute(operation, name, static_cast<const void*>(&value), sizeof(T)),
      "cublasLtMatmulDescSetAttribute");
}

void set_scales(cublasLtMatmulDesc_t operation, const LibraryProduct& product) {
  if (product.scales == Fp8Scales::none) return;
  set<const void*>(operation, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, product.weight_scales);
  set<const void*>(operation, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, product.in_scales);
#if CUBLAS_VERSION >= 120900
  const auto mode = product.scales == Fp8Scales::by_row ? CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F
                                                        : CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F;
  set<int32_t>(
      operation, CUBLASLT_MATMUL_DESC_A_SCALE_MODE,
      product.scales == Fp8Scales::by_block ? CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F : mode);
  set<int32_t>(operation, CUBLASLT_MATMUL_DESC_B_SCALE_MODE, mode);
#endif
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

void with_bias_and_cap(const MatmulArgs& args, const Queue& queue,
                       const std::function<void(bool adds)>& product) {
  // The library's bias epilogue would not take float32 beside a 16-bit result.
  const bool filled = args.bias != nullptr || (args.in.width == 0 && !args.accumulate);
  if (filled) fill_rows(args.out, args.bias, queue);
  if (args.in.width > 0) product(filled || args.accumulate);
  if (args.softcap > 0) soft_cap(args.out, args.softcap, queue);
}

Matmul::Matmul(const Queue& queue, Logger log)
    : queue_(queue),
      capability_(require_device(queue.device()).compute_capability),
      log_(std::move(log)) {
  cublasLtHandle_t library = nullptr;
  check_blas(cublasLtCreate(&library), "cublasLtCreate");
  library_.reset(library);
}

void Matmul::run(const MatmulArgs& args, const Choices& choices) {
  if (args.out.count == 0 || args.out.width == 0) return;
  with_bias_and_cap(args, queue_, [&](bool adds) {
    const void* weights = static_cast<const DeviceMatrix&>(*args.weight).data.get();
    choices.run(Operation::product, args.out.count, [&](Implementation which) {
      if (which == Implementation::cublaslt) {
        multiply(args.in, weights, args.out, adds);
      } else {
        plain_product(args.in, weights, args.out, adds, queue_);
      }
      return true;
    });
  });
}

void Matmul::multiply(const Rows& in, const void* weights, const Rows& out, bool accumulate) {
  if (offers({in, weights, out})) return multiply({in, weights, out}, 1, accumulate);
  std::exchange(log_, {}).warn(
      "cuBLASLt cannot multiply {} rows of {} by weights of {} x {} into {}, so such products take "
      "a slower kernel",
      in.count, name_of(in.dtype), out.width, in.width, name_of(out.dtype));
  plain_product(in, weights, out, accumulate, queue_);
}

bool Matmul::has_fp8(Fp8Scales scales) const {
  if (scales == Fp8Scales::none) return capability_ >= 89;
  return capability_ == 90 &&
         std::min<size_t>(CUBLAS_VERSION, cublasLtGetVersion()) >= kScaleModesVersion;
}

void Matmul::multiply(const LibraryProduct& product, float factor, bool accumulate) {
  const Plan& plan = *plan_for(product);
  set_scales(plan.operation.get(), product);
  const float beta = accumulate ? 1 : 0;
  void* out = product.out.data;
  const Buffer workspace = queue_.scratch(queue_.scratch_bytes());
  check_blas(cublasLtMatmul(library_.get(), plan.operation.get(), &factor, product.weights,
                            plan.weights.get(), product.in.data, plan.in.get(), &beta, out,
                            plan.out.get(), out, plan.out.get(), &plan.choice.algo, workspace.get(),
                            queue_.scratch_bytes(), queue_.stream()),
             "cublasLtMatmul");
}

const Matmul::Plan* Matmul::plan_for(const LibraryProduct& product) {
  const Rows& in = product.in;
  const Rows& out = product.out;
  const Problem problem{.rows = out.count,
                        .outputs = out.width,
                        .inputs = in.width,
                        .in_stride = in.stride,
                        .out_stride = out.stride,
                        .in_type = in.dtype,
                        .out_type = out.dtype,
                        .scales = product.scales,
                        .weight_alignment = alignment_of(product.weights, in.width, in.dtype),
                        .in_alignment = alignment_of(in.data, in.stride, in.dtype),
                        .out_alignment = alignment_of(out.data, out.stride, out.dtype)};
  auto found = plans_.find(problem);
  if (found == plans_.end()) found = plans_.emplace(problem, make_plan(problem, product)).first;
  return found->second ? &*found->second : nullptr;
}

std::optional<Matmul::Plan> Matmul::make_plan(const Problem& problem,
                                              const LibraryProduct& product) {
  const DType type = problem.in_type;
  if (type == DType::fp8_e4m3 && !has_fp8(problem.scales)) return std::nullopt;
  Plan plan{.weights = Layout(make_layout(type, problem.inputs, problem.outputs, problem.inputs)),
            .in = Layout(make_layout(type, problem.inputs, problem.rows, problem.in_stride)),
            .out = Layout(
                make_layout(problem.out_type, problem.outputs, problem.rows, problem.out_stride))};
  cublasLtMatmulDesc_t operation = nullptr;
  check_blas(cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F),
             "cublasLtMatmulDescCreate");
  plan.operation.reset(operation);
  set<int32_t>(operation, CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  set_scales(operation, product);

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
      library_.get(), operation, plan.weights.get(), plan.in.get(), plan.out.get(), plan.out.get(),
      preference.get(), 1, &plan.choice, &found);
  // Whatever the library's reason to refuse FP8, another implementation takes the product.
  if (status != CUBLAS_STATUS_NOT_SUPPORTED && type != DType::fp8_e4m3)
    check_blas(status, "cublasLtMatmulAlgoGetHeuristic");
  const bool offered = status == CUBLAS_STATUS_SUCCESS && found > 0;
  if (offered && plan.choice.state == CUBLAS_STATUS_SUCCESS) return plan;
  return std::nullopt;
}

}  // namespace lockstep::cuda
