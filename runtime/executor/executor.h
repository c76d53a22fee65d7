#pragma once

#include <exception>
#include <span>
#include <string>

#include "kernels/backend.h"
#include "monitoring/metrics.h"
#include "runtime/scheduling/step_plan.h"

namespace lockstep {

/// Runs plans on all ranks, however those are arranged and reached. This is all that rank 0's loop
/// knows of them. One thread at a time uses it, and a call throws if a rank fails.
class Executor {
 public:
  virtual ~Executor() = default;

  /// Whether it takes another step before the oldest is waited for.
  virtual bool has_room() const = 0;
  virtual bool busy() const = 0;
  /// Queues a step. The plan may be changed once this returns.
  virtual void submit(const StepPlan& plan) = 0;
  /// Completes the latest step, whose plan said `samples_later`. Until then there is no room.
  virtual void submit_samples(const StepPlan& plan) = 0;
  /// Waits for the oldest step.
  virtual StepResult wait() = 0;
  /// Throws if a rank is known to have failed.
  virtual void check() const = 0;
  /// Each rank's totals. Those of the others may be a step behind.
  virtual std::span<const RankFigures> figures() const = 0;
  /// Of the step that was last waited for. Null if the model has no experts.
  virtual const ExpertFigures* expert_figures() const { return nullptr; }
};

}  // namespace lockstep
