#pragma once

#include <functional>
#include <vector>

#include "kernels/check/workbench.h"
#include "kernels/cuda/module.h"
#include "parallel/transport/device_module.h"
#include "runtime/trials/problem.h"

namespace lockstep::trials {

/// A problem at one size, with made-up numbers.
struct Exercise {
  int row_class = 0;
  int rows = 0;  ///< Of the result.
  int width = 0;
  /// The result's rows repeat after so many. So the slow reference computes few, yet all are
  /// checked.
  int period = 0;
  bool in_graph = false;  ///< The engine would replay it.
  /// Queues the work for the result's first `out.count` rows, as the back end's choices say.
  std::function<void(const Rows& out)> run;
  double weight = 1;  ///< Of its time, in the choice.
};

struct ExerciseSite {
  GpuBackend& backend;
  Workbench& bench;  ///< It holds the inputs.
  /// The sizes grow with it, so that the largest fills the chip.
  int multiprocessors = 0;
  DeviceCommunicator* ranks = nullptr;
};

std::vector<Exercise> make_exercises(const ExerciseSite& site, const Problem& problem);

}  // namespace lockstep::trials
