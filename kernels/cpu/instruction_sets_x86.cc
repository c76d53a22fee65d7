#include <sys/syscall.h>
#include <unistd.h>

#include "kernels/cpu/instruction_sets.h"

namespace lockstep::cpu {
namespace {

// From Linux 5.16's interface for optional registers.
constexpr int kGetSupportedFeatures = 0x1021;
constexpr int kRequestFeature = 0x1023;
constexpr int kTileData = 18;

bool has_amx() {
  uint64_t features = 0;
  return syscall(SYS_arch_prctl, kGetSupportedFeatures, &features) == 0 &&
         (features >> kTileData & 1) != 0 && __builtin_cpu_supports("amx-bf16");
}

}  // namespace

bool request_amx() { return syscall(SYS_arch_prctl, kRequestFeature, kTileData) == 0; }

std::vector<InstructionSet> supported_instruction_sets() {
  __builtin_cpu_init();
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __builtin_cpu_supports("bmi2") && __builtin_cpu_supports("f16c");
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  const bool has_bfloat16_dot = __builtin_cpu_supports("avx512bf16");
  std::vector<InstructionSet> sets;
  if (has_avx512) {
    const bool has_vnni = __builtin_cpu_supports("avx512vnni");
    // Intel's products of pairs are slower than its float32 ones.
    const bool pairs_pay = has_bfloat16_dot && !__builtin_cpu_is("intel");
    if (has_amx()) {
      sets.push_back({"amx", "AMX", &avx512::kKernels, pairs_pay, has_vnni, false, true});
    }
    sets.push_back({"avx512", "AVX-512", &avx512::kKernels, pairs_pay, has_vnni});
    if (has_bfloat16_dot) {
      sets.push_back({"avx512bf16", "AVX-512 BF16", &avx512::kKernels, true, has_vnni, true});
    }
  }
  if (has_avx2) {
    const bool has_vnni = __builtin_cpu_supports("avxvnni");
    sets.push_back({"avx2", "AVX2", &avx2::kKernels, false, has_vnni});
  }
  sets.push_back({"portable", "portable", &portable::kKernels});
  return sets;
}

ReadTuning read_tuning() {
  __builtin_cpu_init();
  if (__builtin_cpu_is("amdfam19h") && __builtin_cpu_supports("avx512f")) {  // Zen 4.
    return {.one_stream = true, .near_bytes = 192, .far_bytes = 1536, .lone_int8_bytes = 0};
  }
  if (__builtin_cpu_supports("amx-tile")) return {.far_bytes = 4096};
  return {};
}

}  // namespace lockstep::cpu
