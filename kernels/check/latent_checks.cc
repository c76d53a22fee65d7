#include "kernels/check/self_check.h"

namespace lockstep {

void check_latent_kernels(SelfCheck& /*run*/) {}

}  // namespace lockstep
