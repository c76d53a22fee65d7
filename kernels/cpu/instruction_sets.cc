#include "kernels/cpu/instruction_sets.h"

#include <cstdlib>

#include "core/fail.h"

namespace lockstep::cpu {

InstructionSet choose_instruction_set(std::string name, DType weight_type, const Host& host) {
  const char* from_environment = std::getenv("LOCKSTEP_CPU_ISA");
  const bool is_from_environment = name.empty() && from_environment != nullptr;
  if (is_from_environment) name = from_environment;
  const bool is_bfloat16 = weight_type == DType::bfloat16;
  std::string choices;
  for (const InstructionSet& set : supported_instruction_sets(host.chip)) {
    const bool suits = !set.only_by_name && (is_bfloat16 || !set.rounds_matmul_inputs);
    if (name.empty() ? suits : name == set.name) {
      if (set.has_amx && !is_bfloat16) return choose_instruction_set("avx512", weight_type, host);
      if (!set.has_amx || host.grants_amx()) return set;
      if (name.empty()) continue;
      reject(
          "the system refuses this process AMX, as it does if a thread's signal stack is small; "
          "enlarge that stack, or set LOCKSTEP_CPU_ISA=avx512");
    }
    choices += fmt::format("{}{}", choices.empty() ? "" : ", ", set.name);
  }
  reject("{} is '{}', which this processor does not run; choose from {}",
         is_from_environment ? "LOCKSTEP_CPU_ISA" : "the instruction set", name, choices);
}

std::vector<std::string> instruction_sets_from(const InstructionSet& best, const Chip& chip) {
  std::vector<std::string> names;
  for (const InstructionSet& set : supported_instruction_sets(chip)) {
    if (names.empty() ? set.name == best.name : !set.rounds_matmul_inputs) {
      names.emplace_back(set.name);
    }
  }
  return names;
}

}  // namespace lockstep::cpu
