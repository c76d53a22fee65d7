#include "kernels/check/self_check.h"

namespace lockstep {

void check_state_kernels(SelfCheck& /*run*/) {}

}  // namespace lockstep
