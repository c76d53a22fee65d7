#pragma once

#include <string>
#include <vector>

#include "kernels/cpu/kernel_table.h"

namespace lockstep::cpu {

/// Those that this chip runs. The default comes first, and never rounds inputs.
std::vector<InstructionSet> supported_instruction_sets();
/// Asks the system to let this process use AMX, which makes its signal frames 8 KB larger.
bool request_amx();
/// See `CpuOptions::instruction_set`. AMX serves only bfloat16 weights, and otherwise is AVX-512.
InstructionSet choose_instruction_set(std::string name, bool can_use_amx);

}  // namespace lockstep::cpu
