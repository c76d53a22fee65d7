#pragma once

#include <vector>

#include "kernels/check/check_result.h"
#include "parallel/weights/layers.h"

namespace lockstep {

/// Runs each collective on values that every rank can work out alone. All ranks call it together.
std::vector<CheckResult> check_collectives(RankContext rank);

}  // namespace lockstep
