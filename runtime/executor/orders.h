#pragma once

#include <cstddef>
#include <span>
#include <variant>
#include <vector>

#include "runtime/executor/worker_methods.h"
#include "runtime/worker/worker.h"

namespace lockstep {

struct Shutdown {};
struct ExecuteModel {
  const StepPlan* plan = nullptr;
};
/// A step of the drafter, for the last stage.
struct ExecuteDraft {
  const StepPlan* plan = nullptr;
};

/// All that rank 0 can ask of the others, once the model is loaded.
using Order = std::variant<Shutdown, ExecuteModel, CallWorkers, ExecuteDraft>;

void write_order(const Order& order, std::vector<std::byte>& message);
/// The order of this index. It points into `message`, or to `plan`.
Order read_order(size_t kind, std::span<const std::byte> message, StepPlan& plan);

/// Carries rank 0's orders to the other ranks, and their figures back. In a pipeline each stage has
/// one, whose rank 0 is the stage's first.
class OrderChannel {
 public:
  explicit OrderChannel(Worker& worker);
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
  void obey(const CallWorkers& order) const;
  void obey(const ExecuteDraft& order) const;

  Worker& worker_;
  Communicator& host_;
  std::vector<double> header_;
  std::vector<std::byte> message_;
  StepPlan plan_;  ///< The latest that was received.
  bool released_ = false;
};

}  // namespace lockstep
