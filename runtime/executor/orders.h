#pragma once

#include <cstddef>
#include <span>
#include <variant>
#include <vector>

#include "runtime/worker/worker.h"

namespace lockstep {

struct Shutdown {};
struct ExecuteModel {
  const StepPlan* plan = nullptr;
};
struct MeasureLimits {};

/// All that rank 0 can ask of the others, once the model is loaded.
using Order = std::variant<Shutdown, ExecuteModel, MeasureLimits>;

/// Carries rank 0's orders to the other ranks, and their figures back. In a pipeline each stage has
/// one, whose rank 0 is the stage's first.
class OrderChannel {
 public:
  explicit OrderChannel(const Worker& worker);
  /// On rank 0, sends `Shutdown`.
  ~OrderChannel();

  /// On rank 0, which then does its own part.
  void send(const Order& order);
  /// On the other ranks: obeys until `Shutdown`. Throws if any rank fails.
  void follow();

  /// Whether `Shutdown` has passed.
  bool released() const { return released_; }

  /// Each rank's totals, as of the latest order.
  std::vector<RankFigures> figures;

 private:
  size_t exchange(size_t kind);
  Order receive();
  void obey(const Shutdown& /*order*/) { released_ = true; }
  void obey(const ExecuteModel& order) const;
  void obey(const MeasureLimits& order) const;

  const Worker& worker_;
  Communicator& host_;
  std::vector<double> header_;
  std::vector<std::byte> message_;
  StepPlan plan_;  ///< The latest that was received.
  bool released_ = false;
};

}  // namespace lockstep
