#pragma once

// Plans that run at start-up, while the pool holds nothing. They keep no recurrent state.

#include "runtime/scheduling/step_plan.h"
#include "runtime/worker/settings.h"

namespace lockstep {

/// The most tokens that a step can have, in as many sequences as it can have, all with logits. It
/// takes as many blocks as its tables have entries.
StepPlan largest_plan(const Settings& settings, int logit_rows);

/// One token, in block 0.
StepPlan smallest_plan(const Settings& settings);

}  // namespace lockstep
