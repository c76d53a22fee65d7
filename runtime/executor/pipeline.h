#pragma once

#include <deque>
#include <vector>

#include "runtime/executor/orders.h"

namespace lockstep {

/// What goes round the ring of stages: an order, and what the stages so far have made of it.
struct Parcel {
  size_t kind = 0;  ///< The order's index.
  Message order;
  /// For the first stage, the embeddings that requests give. After it, the hidden states,
  /// unless they go from GPU to GPU.
  Message states;
  std::vector<RankFigures> figures;  ///< By rank.
  ExpertFigures experts;
  std::vector<uint16_t> routes;  ///< As in `StepResult`.
};

/// Rank 0's end of a pipeline. A step goes to the first stage when it is submitted, and rank 0's
/// own stage, the last, runs it when it is waited for.
class Pipeline {
 public:
  /// `stage` reaches the other ranks of the last stage, and outlives it.
  Pipeline(const Worker& worker, OrderChannel& stage);
  /// Lets the other stages go, and drops the steps in flight.
  ~Pipeline();

  bool has_room() const { return submitted_ - finished_ < plans_.size(); }
  bool busy() const { return submitted_ > finished_; }
  void submit(const StepPlan& plan);
  StepResult wait();
  /// Returns when all the other stages have been given an order that is not a step.
  void announce(const Order& order);

  std::span<const RankFigures> figures() const { return latest_.figures; }
  const ExpertFigures* expert_figures() const {
    return latest_.experts.tokens.empty() ? nullptr : &latest_.experts;
  }

 private:
  const Worker& worker_;
  OrderChannel& stage_;
  std::vector<StepPlan> plans_;  ///< Those in flight take turns in these.
  size_t submitted_ = 0;
  size_t finished_ = 0;
  std::deque<Parcel> early_;  ///< Steps that came round before an announcement did.
  Parcel blank_;
  Parcel latest_;
};

/// What any rank but 0 does once it has loaded: it obeys until `Shutdown`. Throws if a rank fails.
void follow_orders(Worker& worker, OrderChannel& stage);

}  // namespace lockstep
