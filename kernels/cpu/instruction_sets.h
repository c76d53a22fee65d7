#pragma once

// Which kernels a chip takes. The choice is a function of a `Chip`, so any machine can test it.

#include <functional>
#include <string>
#include <vector>

#include "kernels/cpu/kernel_table.h"

namespace lockstep::cpu {

/// What a processor has, of all that the kernels can use.
struct Chip {
  bool avx2 = false;
  bool avx_vnni = false;
  bool avx512 = false;
  bool avx512_vnni = false;
  bool avx512_bf16 = false;
  bool amx = false;
  bool is_intel = false;
};

Chip this_chip();

/// Those that a chip runs, best first, and in one order for all chips.
std::vector<InstructionSet> supported_instruction_sets(const Chip& chip = this_chip());

/// Asks the system to let this process use AMX, which makes its signal frames 8 KB larger.
bool request_amx();

struct Host {
  Chip chip = this_chip();
  std::function<bool()> grants_amx = request_amx;
};

/// See `CpuOptions::instruction_set`. Only bfloat16 weights take AMX, or round inputs unasked.
InstructionSet choose_instruction_set(std::string name, DType weight_type, const Host& host = {});

/// See `usable_instruction_sets`.
std::vector<std::string> instruction_sets_from(const InstructionSet& best, const Chip& chip);

}  // namespace lockstep::cpu
