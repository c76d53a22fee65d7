#pragma once

// What the back end and the kernels in simd/ share. Those are built once for each instruction set.

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/backend.h"
#include "kernels/cpu/attention_plan.h"
#include "kernels/cpu/memory.h"
#include "kernels/cpu/thread_pool.h"

namespace lockstep::cpu {

/// In the back end's own cache layout, a head's keys are [block_size / 16, head_dim, 16].
inline constexpr int kKeyPanel = 16;

struct InstructionSet;

/// How a chip best reads weights from memory. No bits depend on it.
struct ReadTuning {
  bool one_stream = false;  ///< Of weights that are not quantised, in place of several.
  // How far ahead each of several streams of quantised weights is prefetched into the first-level
  // cache and, unless it is 0, into the second. More would crowd the core's queue of misses.
  size_t near_bytes = 512;
  size_t far_bytes = 0;
  size_t lone_int8_bytes = 2048;  ///< The same for a panel of int8 that is read alone.
};

ReadTuning read_tuning();

/// What one back end's kernels run with.
struct Context {
  Context(int threads, const InstructionSet& set);

  ThreadPool pool;
  Workspace workspace;
  WeightArena weights;
  AttentionPlan attention;
  size_t core_cache_bytes = 0;
  bool has_bfloat16_dot = false;
  bool has_vnni = false;
  bool rounds_matmul_inputs = false;
  bool has_amx = false;
  ReadTuning reading = read_tuning();
};

struct KernelTable {
  std::unique_ptr<Matrix> (*pack)(Context&, const MatrixSource&, DType);
  void (*embed)(Context&, const EmbedArgs&);
  void (*add_norm)(Context&, const AddNormArgs&);
  void (*matmul)(Context&, const MatmulArgs&);
  void (*activate)(Context&, const ActivateArgs&);
  void (*rotary_angles)(Context&, const RotaryAnglesArgs&);
  void (*mean_squares)(Context&, const MeanSquaresArgs&);
  void (*rotate_and_cache)(Context&, const RotateAndCacheArgs&);
  void (*attend)(Context&, const AttendArgs&);
  void (*sample)(Context&, const SampleArgs&);
  DeviceLimits (*measure_limits)(Context&, const std::function<void()>&);
  std::unique_ptr<ExpertKernels> (*make_expert_kernels)(Context&);
  std::unique_ptr<StateKernels> (*make_state_kernels)(Context&);
  std::unique_ptr<LatentKernels> (*make_latent_kernels)(Context&);
  std::unique_ptr<LoraKernels> (*make_lora_kernels)(Context&);
};

namespace avx512 {
extern const KernelTable kKernels;
}
namespace avx2 {
extern const KernelTable kKernels;
}
namespace portable {
extern const KernelTable kKernels;
}

struct InstructionSet {
  std::string_view name;   ///< As `CpuOptions` spells it.
  std::string_view title;  ///< As the log does.
  const KernelTable* kernels = nullptr;
  bool has_bfloat16_dot = false;
  bool has_vnni = false;
  /// Whether what multiplies bfloat16 weights is rounded to bfloat16 first, for twice the rate.
  bool rounds_matmul_inputs = false;
  bool has_amx = false;       ///< It may be used once `request_amx` has succeeded.
  bool only_by_name = false;  ///< The next one is quicker on this chip.
};

}  // namespace lockstep::cpu
