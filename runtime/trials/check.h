#pragma once

// Checks each heavy operation's implementations on a rank's GPU, and chooses among them.

#include <string>
#include <vector>

#include "kernels/cuda/module.h"
#include "parallel/transport/communicator.h"
#include "runtime/trials/ranking.h"
#include "runtime/trials/survey.h"

namespace lockstep::trials {

struct CheckRequest {
  /// Without one, the shapes are typical ones, and the cache is neither read nor written.
  Rehearsal rehearsal;
  bool ranks_are_threads = false;
  double step_timeout = 0;
};

struct CheckReport {
  std::vector<Outcome> outcomes;
  std::string obstacle;  ///< Why something could not be checked.
};

/// Changes the options' choices, in the same way on all ranks, which call this together. It makes
/// no context on the GPU, and there should be none yet, since some GPUs admit only one.
CheckReport check_and_choose(const KernelModule& module, GpuOptions& options, Communicator& host,
                             const CheckRequest& request);

}  // namespace lockstep::trials
