#pragma once

#include <string>
#include <vector>

#include "runtime/trials/program/exercises.h"

namespace lockstep::trials {

/// One problem's exercises, and the plain implementation's answers to them.
class Trial {
 public:
  /// The plain implementation runs on `reference`, which is the site's back end unless that has
  /// fixed implementations.
  Trial(const ExerciseSite& site, const Problem& problem, GpuBackend& reference);

  /// Checks and times one implementation, and calls `progress` before each exercise. After a faulty
  /// one, the GPU is not to be used again.
  Finding run(Implementation which, const std::function<void()>& progress);

 private:
  /// Says what is wrong, if anything is.
  std::string compare(Workbench& bench, const Rows& out, const Values& wanted) const;
  double time(const Exercise& exercise, const Rows& out) const;

  ExerciseSite site_;
  Problem problem_;
  std::vector<Exercise> exercises_;
  std::vector<Values> answers_;
};

}  // namespace lockstep::trials
