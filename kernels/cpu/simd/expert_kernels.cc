#include "kernels/expert_kernels.h"

#include "kernels/cpu/simd/kernels.h"

namespace lockstep::cpu::LOCKSTEP_ISA {

std::unique_ptr<ExpertKernels> make_expert_kernels(Context& /*context*/) {
  return std::make_unique<ExpertKernels>();
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
