#pragma once

#include <vector>

#include "parallel/weights/layers.h"
#include "runtime/models/model_spec.h"

namespace lockstep {

/// The activations of one step. An encoder and its decoder take turns in them.
struct Workspace {
  Workspace(RankContext rank, const ModelSpec& spec, int max_tokens);

  Activations sum;  ///< What ranks add up.
  Activations residual;
  Activations normed;
  Activations expanded;  ///< A block's first projection.
  Activations mixed;     ///< What attention or the activation makes of that.
  std::vector<Activations> angles;
};

}  // namespace lockstep
