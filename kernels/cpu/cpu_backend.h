#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/backend.h"

namespace lockstep {

struct CpuOptions {
  DType weight_type = DType::float32;
  int threads = 1;  ///< The calling thread is one of them.
  /// "amxbf16", "amx", "avx512bf16", "avx512", "avx2" or "portable". Empty takes
  /// `LOCKSTEP_CPU_ISA`, or the chip's default.
  std::string instruction_set;
  bool vnni = true;  ///< Whether to use it if the chip has it. The bits are the same either way.
};

std::unique_ptr<Backend> make_cpu_backend(const CpuOptions& options);

/// The instruction sets that this process can give weights of a type, best first: the one that it
/// would take alone, and then the plainer ones that do not round.
std::vector<std::string> usable_instruction_sets(DType weight_type);

}  // namespace lockstep
