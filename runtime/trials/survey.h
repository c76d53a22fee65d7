#pragma once

#include <functional>
#include <vector>

#include "parallel/weights/layers.h"
#include "runtime/trials/problem.h"

namespace lockstep::trials {

/// A problem that a model has, and what is known of it.
struct Task {
  Problem problem;
  int uses = 1;  ///< In a step.
  std::vector<Finding> findings;
  bool solved = false;
};

/// What a model's steps are like, beyond what one of them shows.
struct StepBounds {
  int block_size = 0;
  int max_model_len = 0;
  int max_tokens = 0;
  int hidden_size = 0;
};

/// Loads a rank's share of a model on the context that it is given, and runs its largest step.
using Rehearsal = std::function<StepBounds(RankContext)>;

/// The distinct problems of a rehearsal, on a back end that has these traits, reads no matrix and
/// computes nothing. They have no candidates yet. This makes no collective call.
std::vector<Task> survey(const Rehearsal& rehearsal, const BackendTraits& traits, int rank,
                         int ranks);

/// Runs `load` on such a back end, which opens every expert. So it fails as a real load would for a
/// tensor's name, shape or type, but takes no device memory.
void load_in_vain(const std::function<void(RankContext)>& load, const BackendTraits& traits,
                  int rank, int ranks);

/// In place of a model's: those of a layer like Llama's, at a size that suits the chip.
std::vector<Task> typical_tasks(const BackendTraits& traits, int multiprocessors, int ranks);

}  // namespace lockstep::trials
