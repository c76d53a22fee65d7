#include "kernels/cpu/instruction_sets.h"

namespace lockstep::cpu {

std::vector<InstructionSet> supported_instruction_sets() {
  return {{"portable", "portable", &portable::kKernels}};
}

bool request_amx() { return false; }

ReadTuning read_tuning() { return {}; }

}  // namespace lockstep::cpu
