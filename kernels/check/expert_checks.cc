#include "kernels/check/self_check.h"

namespace lockstep {

void check_expert_kernels(SelfCheck& /*run*/) {}

}  // namespace lockstep
