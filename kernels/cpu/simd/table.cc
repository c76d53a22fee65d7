#include "kernels/cpu/simd/kernels.h"

namespace lockstep::cpu::LOCKSTEP_ISA {

const KernelTable kKernels = {.pack = pack,
                              .embed = embed,
                              .add_norm = add_norm,
                              .matmul = matmul,
                              .activate = activate,
                              .rotary_angles = rotary_angles,
                              .mean_squares = mean_squares,
                              .rotate_and_cache = rotate_and_cache,
                              .attend = attend,
                              .sample = sample,
                              .measure_limits = measure_limits,
                              .make_expert_kernels = make_expert_kernels,
                              .make_state_kernels = make_state_kernels,
                              .make_latent_kernels = make_latent_kernels,
                              .make_lora_kernels = make_lora_kernels};

}  // namespace lockstep::cpu::LOCKSTEP_ISA
