#pragma once

#include <chrono>
#include <span>
#include <string>
#include <vector>

#include "parallel/transport/communicator.h"
#include "runtime/trials/survey.h"

namespace lockstep::trials {

/// Has `lockstep-trials` solve tasks. An implementation that is wrong, traps or hangs gets a faulty
/// finding, and the program is started again without it.
struct Supervisor {
  std::vector<std::string> command;  ///< Up to the rank.
  std::chrono::duration<double> time_to_run{};
  std::chrono::duration<double> time_to_prepare{};

  /// Each returns why a task is left unsolved, if one is.
  std::string solve(std::span<Task> tasks) const;
  /// All ranks call this together, and their programs connect to each other.
  std::string solve_together(Task& task, Communicator& host) const;
};

}  // namespace lockstep::trials
