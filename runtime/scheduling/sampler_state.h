#pragma once

#include <memory>
#include <vector>

#include "runtime/scheduling/step_plan.h"
#include "runtime/scheduling/task.h"

namespace lockstep {

/// A number in [0, 1) that depends on these three alone, so no batch or retry can change it.
double draw_uniform(uint64_t seed, int choice, int position);

/// Turns one choice's settings and history into the sampler's arguments.
class SamplerState {
 public:
  SamplerState(const Task& task, int choice);

  void add_generated(TokenId token);
  /// How to choose the token at `position`. Appends to the plan's adjustments and masks. With a
  /// grammar, no token may be pending.
  SampleRow row(int position, int pending, StepPlan& plan);
  /// Whether the latest row allowed no token because the grammar had reached its end.
  bool exhausted() const { return exhausted_; }

 private:
  bool penalised() const;
  TokenAdjustment& adjustment(TokenId token);
  void note_request();
  Matcher& matcher();
  int add_mask(bool may_end, StepPlan& plan);

  const Task& task_;
  int choice_;
  bool noted_request_ = false;
  std::vector<TokenAdjustment> adjustments_;  ///< Sorted by token.
  std::unique_ptr<Matcher> matcher_;
  std::vector<TokenId> unmatched_;  ///< Generated, and not yet given to the matcher.
  bool next_is_forced_;
  bool exhausted_ = false;
};

}  // namespace lockstep
