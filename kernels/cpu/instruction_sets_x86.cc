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
  return __builtin_cpu_supports("amx-bf16") &&
         syscall(SYS_arch_prctl, kGetSupportedFeatures, &features) == 0 &&
         (features >> kTileData & 1) != 0;
}

}  // namespace

bool request_amx() { return syscall(SYS_arch_prctl, kRequestFeature, kTileData) == 0; }

Chip this_chip() {
  __builtin_cpu_init();
  return {.avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                  __builtin_cpu_supports("bmi2") && __builtin_cpu_supports("f16c"),
          .avx_vnni = __builtin_cpu_supports("avxvnni") != 0,
          .avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw"),
          .avx512_vnni = __builtin_cpu_supports("avx512vnni") != 0,
          .avx512_bf16 = __builtin_cpu_supports("avx512bf16") != 0,
          .amx = has_amx(),
          .is_intel = __builtin_cpu_is("intel") != 0};
}

std::vector<InstructionSet> supported_instruction_sets(const Chip& chip) {
  std::vector<InstructionSet> sets;
  if (chip.avx512) {
    // Intel's products of pairs are slower than its float32 ones.
    const bool pairs_pay = chip.avx512_bf16 && !chip.is_intel;
    const auto add = [&](std::string_view name, std::string_view title) -> InstructionSet& {
      return sets.emplace_back(
          InstructionSet{name, title, &avx512::kKernels, pairs_pay, chip.avx512_vnni});
    };
    if (chip.amx && chip.avx512_bf16) {
      InstructionSet& set = add("amxbf16", "AMX BF16");
      set.has_amx = set.rounds_matmul_inputs = true;
    }
    if (chip.amx) add("amx", "AMX").has_amx = true;
    if (chip.avx512_bf16) {
      InstructionSet& set = add("avx512bf16", "AVX-512 BF16");
      set.has_bfloat16_dot = set.rounds_matmul_inputs = true;
      set.only_by_name = !pairs_pay;
    }
    add("avx512", "AVX-512");
  }
  if (chip.avx2) sets.push_back({"avx2", "AVX2", &avx2::kKernels, false, chip.avx_vnni});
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
