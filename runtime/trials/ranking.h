#pragma once

#include <span>
#include <string>
#include <vector>

#include "runtime/trials/survey.h"

namespace lockstep::trials {

/// What the check made of one operation, in words.
struct Outcome {
  std::string operation;
  std::string choice;
  std::vector<std::string> dropped;  ///< Each names an implementation, and gives its fault.
};

/// Drops from `choices` what was faulty on any task, and what took none. Unless they are fixed, it
/// puts first what took least time over all. The plain implementation is only ever the last resort.
/// Gives an outcome for each operation that has a task, and throws if one has nothing left.
std::vector<Outcome> rank_implementations(std::span<const Task> tasks, Choices& choices);

}  // namespace lockstep::trials
