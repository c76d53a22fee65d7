#include "kernels/state_kernels.h"

#include "kernels/cpu/simd/kernels.h"

namespace lockstep::cpu::LOCKSTEP_ISA {

std::unique_ptr<StateKernels> make_state_kernels(Context& /*context*/) {
  return std::make_unique<StateKernels>();
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
