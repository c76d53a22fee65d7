#pragma once

#include <vector>

#include "core/range.h"
#include "runtime/models/model_spec.h"

namespace lockstep {

/// Each stage's layers, with weights as even as the model allows. Half the head counts for the last
/// stage. Throws if the model cannot have so many stages.
std::vector<Range> cut_into_stages(const ModelSpec& spec, int stages);

}  // namespace lockstep
