#pragma once

#include "runtime/models/model_spec.h"

namespace lockstep {

/// The multi-token prediction head that this family's checkpoints come with, as a model of one
/// layer. Throws if the family has none that we know.
ModelSpec mtp_head_of(const ModelSpec& target);
/// Throws if the checkpoint was saved without it.
void require_mtp_head(const ModelSpec& head, const WeightSource& weights);

}  // namespace lockstep
