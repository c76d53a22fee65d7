#include "kernels/latent_kernels.h"

#include "kernels/cpu/simd/kernels.h"

namespace lockstep::cpu::LOCKSTEP_ISA {

std::unique_ptr<LatentKernels> make_latent_kernels(Context& /*context*/) {
  return std::make_unique<LatentKernels>();
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
