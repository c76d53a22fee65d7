// cuBLASLt, for the one form of matmul that the back end uses: transpose(A) * B, in 16-bit types or
// E4M3.

#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "tests/cuda_emulator/device/memory.h"
#include "tests/cuda_emulator/device/planted.h"
#include "tests/cuda_emulator/device/queue.h"
#include "tests/cuda_emulator/libraries/entry.h"
#include "tests/cuda_emulator/libraries/fp8_rules.h"
#include "tests/cuda_emulator/libraries/gemm.h"
#include "tests/cuda_emulator/settings.h"

namespace lockstep::emulator {
namespace {

constexpr auto kInvalid = CUBLAS_STATUS_INVALID_VALUE;
constexpr auto kUnsupported = CUBLAS_STATUS_NOT_SUPPORTED;
constexpr uint32_t kFullAlignment = 256;
constexpr uint64_t kWantedWorkspace = 64 << 10;

struct Context {
  const Device& device;
};

struct Description {
  int32_t transpose_a = CUBLAS_OP_N;
  int32_t transpose_b = CUBLAS_OP_N;
  Scales a_scales;
  Scales b_scales;
};

/// For A, B, C and D.
template <typename T>
using PerMatrix = std::array<T, 4>;

struct Preference {
  uint64_t workspace_bytes = 0;
  uint32_t reduction_schemes = CUBLASLT_REDUCTION_SCHEME_MASK;
  PerMatrix<uint32_t> alignments = {kFullAlignment, kFullAlignment, kFullAlignment, kFullAlignment};
};

/// The heuristic's answer relies on everything that it was promised.
struct Algorithm {
  uint64_t problem;
  uint64_t workspace_bytes;
  PerMatrix<uint32_t> alignments;
};
static_assert(sizeof(Algorithm) <= sizeof(cublasLtMatmulAlgo_t));

using Contexts = Handles<cublasLtHandle_t, Context, CUBLAS_STATUS_NOT_INITIALIZED>;
using Descriptions = Handles<cublasLtMatmulDesc_t, Description, kInvalid>;
using Layouts = Handles<cublasLtMatrixLayout_t, MatrixLayout, kInvalid>;
using Preferences = Handles<cublasLtMatmulPreference_t, Preference, kInvalid>;

template <typename Body>
cublasStatus_t call(Body body, std::source_location site = std::source_location::current()) {
  return library_call(site, CUBLAS_STATUS_EXECUTION_FAILED, body);
}

template <typename T>
void set(T& field, const void* value, size_t bytes) {
  require(value != nullptr && bytes == sizeof(T), kInvalid, "the attribute has {} bytes, not {}",
          sizeof(T), bytes);
  std::memcpy(static_cast<void*>(&field), value, bytes);
}

PerMatrix<MatrixLayout> checked_problem(cublasLtHandle_t context, cublasLtMatmulDesc_t description,
                                        const PerMatrix<cublasLtMatrixLayout_t>& handles) {
  require(&Contexts::get(context)->device == &Device::current(), kInvalid,
          "the handle was made on another device than the current one");
  const Description form = *Descriptions::get(description);
  require(form.transpose_a == CUBLAS_OP_T && form.transpose_b == CUBLAS_OP_N, kUnsupported,
          "only transpose(A) * B is emulated");
  PerMatrix<MatrixLayout> layouts;
  std::ranges::transform(handles, layouts.begin(),
                         [](auto handle) { return *Layouts::get(handle); });
  const auto& [a, b, c, d] = layouts;
  const bool fp8 = a.type == CUDA_R_8F_E4M3;
  require(a.type != CUDA_R_32F && b.type == a.type && c.type == d.type &&
              (fp8 ? d.type != a.type : d.type == a.type || d.type == CUDA_R_32F),
          kUnsupported, "A and B must share a narrow type, and C and D one that goes with it");
  if (fp8) require_fp8_rules(layouts, form.a_scales, form.b_scales, Device::current().capability());
  for (const Scales& scales : {form.a_scales, form.b_scales}) {
    require(fp8 || (scales.data == nullptr && scales.mode == ScaleMode::scalar), kInvalid,
            "only FP8 has scales");
  }
  require(a.rows == b.rows && a.columns == d.rows && b.columns == d.columns && c.rows == d.rows &&
              c.columns == d.columns,
          kInvalid, "the shapes disagree: A {} x {}, B {} x {}, C {} x {}, D {} x {}", a.rows,
          a.columns, b.rows, b.columns, c.rows, c.columns, d.rows, d.columns);
  return layouts;
}

uint64_t fingerprint(const PerMatrix<MatrixLayout>& layouts, const Description& form) {
  uint64_t hash =
      1 + 8 * static_cast<int>(form.a_scales.mode) + static_cast<int>(form.b_scales.mode);
  for (const MatrixLayout& layout : layouts) {
    for (const int64_t field :
         {int64_t{layout.type}, layout.rows, layout.columns, layout.leading}) {
      hash = hash * 0x100000001B3 + field;
    }
  }
  return hash;
}

bool aligned(const void* address, size_t alignment) {
  return reinterpret_cast<uintptr_t>(address) % alignment == 0;
}

bool overlap(AddressRange a, AddressRange b) { return a.contains(b.start) || b.contains(a.start); }

PerMatrix<AddressRange> checked_operands(const Gemm& gemm, const Algorithm& algorithm) {
  const PerMatrix<AddressRange> ranges = {
      {{gemm.a, gemm.a_layout.span_bytes()},
       {gemm.b, gemm.b_layout.span_bytes()},
       {gemm.c, gemm.beta != 0 ? gemm.c_layout.span_bytes() : 0},
       {gemm.d, gemm.d_layout.span_bytes()}}};
  for (size_t i = 0; i < ranges.size(); ++i) {
    const std::string name = fmt::format("matrix {}", "ABCD"[i]);
    require_memory(ranges[i].start, ranges[i].size, Device::current().ordinal(), name);
    require(aligned(ranges[i].start, algorithm.alignments[i]), kUnsupported,
            "{} is at {}, but the heuristic was promised a multiple of {}", name, ranges[i].start,
            algorithm.alignments[i]);
  }
  for (const auto& [scales, layout] :
       {std::pair(gemm.a_scales, gemm.a_layout), std::pair(gemm.b_scales, gemm.b_layout)}) {
    require_memory(scales.data, sizeof(float) * scale_count(scales, layout),
                   Device::current().ordinal(), "the scales");
  }
  require(!overlap(ranges[3], ranges[0]) && !overlap(ranges[3], ranges[1]), kInvalid,
          "D overlaps A or B");
  require(gemm.c != gemm.d || gemm.c_layout == gemm.d_layout, kInvalid,
          "in place, C and D must have the same layout");
  return ranges;
}

}  // namespace
}  // namespace lockstep::emulator

using namespace lockstep::emulator;

size_t cublasLtGetVersion() { return CUBLAS_VERSION; }

const char* cublasLtGetStatusString(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return "success";
  return status == kUnsupported ? "not supported" : "refused by the emulator";
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* context) {
  return call([&] {
    Queue::refuse_unsafe_call();
    *context = Contexts::add(std::make_shared<Context>(Device::current()));
  });
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t context) {
  return call([&] { Contexts::remove(context); });
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* description,
                                        cublasComputeType_t compute, cudaDataType_t scale) {
  return call([&] {
    require(compute == CUBLAS_COMPUTE_32F && scale == CUDA_R_32F, kUnsupported,
            "only float32 sums and scales are emulated");
    *description = Descriptions::add(std::make_shared<Description>());
  });
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t description) {
  return call([&] { Descriptions::remove(description); });
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t description,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t bytes) {
  return call([&] {
    const auto form = Descriptions::get(description);
    if (attribute == CUBLASLT_MATMUL_DESC_TRANSA) return set(form->transpose_a, value, bytes);
    if (attribute == CUBLASLT_MATMUL_DESC_TRANSB) return set(form->transpose_b, value, bytes);
    if (attribute == CUBLASLT_MATMUL_DESC_A_SCALE_POINTER)
      return set(form->a_scales.data, value, bytes);
    if (attribute == CUBLASLT_MATMUL_DESC_B_SCALE_POINTER)
      return set(form->b_scales.data, value, bytes);
#if CUBLAS_VERSION >= 120900
    if (attribute == CUBLASLT_MATMUL_DESC_A_SCALE_MODE)
      return set(form->a_scales.mode, value, bytes);
    if (attribute == CUBLASLT_MATMUL_DESC_B_SCALE_MODE)
      return set(form->b_scales.mode, value, bytes);
#endif
    refuse(kUnsupported, "attribute {} is not emulated", static_cast<int>(attribute));
  });
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t leading) {
  return call([&] {
    require(
        type == CUDA_R_16F || type == CUDA_R_16BF || type == CUDA_R_32F || type == CUDA_R_8F_E4M3,
        kUnsupported, "type {} is not emulated", static_cast<int>(type));
    require(rows > 0 && columns > 0 && std::max(rows, columns) <= INT32_MAX &&
                leading >= static_cast<int64_t>(rows),
            kInvalid, "a matrix cannot be {} x {} with a leading dimension of {}", rows, columns,
            leading);
    *layout = Layouts::add(std::make_shared<MatrixLayout>(type, rows, columns, leading));
  });
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return call([&] { Layouts::remove(layout); });
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return call([&] { *preference = Preferences::add(std::make_shared<Preference>()); });
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return call([&] { Preferences::remove(preference); });
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t bytes) {
  return call([&] {
    const auto wish = Preferences::get(preference);
    switch (attribute) {
      case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES:
        return set(wish->workspace_bytes, value, bytes);
      case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK:
        return set(wish->reduction_schemes, value, bytes);
      case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES:
      case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES:
      case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES:
      case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES:
        return set(wish->alignments[attribute - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES], value,
                   bytes);
      default:
        refuse(kUnsupported, "attribute {} is not emulated", static_cast<int>(attribute));
    }
  });
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t context,
                                              cublasLtMatmulDesc_t description,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int* count) {
  return call([&] {
    require(wanted > 0, kInvalid, "{} algorithms were asked for", wanted);
    const auto layouts = checked_problem(context, description, {a, b, c, d});
    const Preference wish = *Preferences::get(preference);
    const bool fp8 = layouts[0].type == CUDA_R_8F_E4M3;
    for (size_t i = 0; i < layouts.size(); ++i) {
      require(std::has_single_bit(wish.alignments[i]) &&
                  wish.alignments[i] >= (fp8 ? 16 : layouts[i].element_bytes()),
              kUnsupported, "matrix {} cannot be aligned to {}", "ABCD"[i], wish.alignments[i]);
    }
    *count = 0;
    if (!has_algorithm(layouts[3].columns)) return;
    const Algorithm algorithm = {fingerprint(layouts, *Descriptions::get(description)),
                                 std::min(wish.workspace_bytes, kWantedWorkspace), wish.alignments};
    results[0] = {.workspaceSize = algorithm.workspace_bytes, .wavesCount = 1};
    std::memcpy(&results[0].algo, &algorithm, sizeof algorithm);
    *count = 1;
  });
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t context, cublasLtMatmulDesc_t description,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* chosen,
                              void* workspace, size_t workspace_bytes, cudaStream_t stream) {
  return call([&] {
    const auto layouts =
        checked_problem(context, description, {a_layout, b_layout, c_layout, d_layout});
    const Description form = *Descriptions::get(description);
    Algorithm algorithm = {};
    if (chosen != nullptr) std::memcpy(&algorithm, chosen, sizeof algorithm);
    require(algorithm.problem == fingerprint(layouts, form), kUnsupported,
            "the algorithm was not chosen for these layouts");
    require(workspace_bytes >= algorithm.workspace_bytes && aligned(workspace, kFullAlignment),
            kInvalid, "the workspace must have {} bytes, at a multiple of {}",
            algorithm.workspace_bytes, kFullAlignment);
    require_memory(workspace, workspace_bytes, Device::current().ordinal(), "the workspace");
    const Gemm gemm = {*static_cast<const float*>(alpha),
                       *static_cast<const float*>(beta),
                       a,
                       b,
                       c,
                       d,
                       layouts[0],
                       layouts[1],
                       layouts[2],
                       layouts[3],
                       form.a_scales,
                       form.b_scales};
    const auto ranges = checked_operands(gemm, algorithm);
    const auto run = [=, device = Device::current_ordinal()](const Gemm& product) {
      size_t bytes = 0;
      for (const AddressRange& range : ranges) {
        require_live(range.start, range.size);
        bytes += range.size;
      }
      trace_work(device, "matmul", bytes);
      require_live(workspace, workspace_bytes);
      std::fill_n(static_cast<uint8_t*>(workspace), algorithm.workspace_bytes, kPoison);
      multiply(product);
    };
    Gemm misread = gemm;
    misread.b_scales.mode = ScaleMode::scalar;
    const auto work = with_planted_fault(
        "activationScales", Device::current(), [=] { run(gemm); }, [=] { run(misread); });
    Queue::on_current_device(stream)->submit(
        {with_planted_fault("cublasLtMatmul", Device::current(), work)});
  });
}
