#include "kernels/cpu/instruction_sets.h"

namespace lockstep::cpu {

Chip this_chip() { return {}; }

std::vector<InstructionSet> supported_instruction_sets(const Chip& /*chip*/) {
  return {{"portable", "portable", &portable::kKernels}};
}

bool request_amx() { return false; }

ReadTuning read_tuning() { return {}; }

}  // namespace lockstep::cpu
