#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "runtime/worker/rank.h"

namespace lockstep {

/// Keeps all ranks in step: rank 0 gives the orders, and the others follow them.
class RankGroup {
 public:
  explicit RankGroup(Rank& rank);
  /// On rank 0, lets the others go.
  ~RankGroup();

  /// On the other ranks: obeys until rank 0 lets them go. Throws if any rank fails.
  void follow();

  // On rank 0.
  bool has_room() const { return rank_.worker().has_room(); }
  bool busy() const { return rank_.worker().in_flight() > 0; }
  void submit(const StepPlan& plan);
  StepResult wait();
  /// Throws if a rank is known to have failed.
  void check() const { rank_.links().vitals->alarm().check(); }
  /// Summed over the ranks.
  DeviceLimits measure_limits();
  /// Each rank's totals. Those of the others are as of the latest order.
  std::span<const RankFigures> figures() const { return figures_; }

 private:
  enum class Order { step, measure, stop };

  Order exchange(Order order);
  DeviceLimits measure();

  Rank& rank_;
  Communicator& host_;
  std::vector<double> header_;
  std::vector<std::byte> message_;
  std::vector<RankFigures> figures_;
  bool released_ = false;
};

}  // namespace lockstep
