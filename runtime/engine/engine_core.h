#pragma once

#include <lockstep/engine.h>

#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "core/logger.h"
#include "runtime/engine/block_ages.h"
#include "runtime/engine/mask_pool.h"
#include "runtime/engine/output_queue.h"
#include "runtime/engine/request_state.h"
#include "runtime/executor/executor.h"

namespace lockstep {

/// Runs `call` with the lock released.
template <typename Call>
auto unlocked(std::unique_lock<std::mutex>& held, const Call& call) {
  const auto relock = [](std::unique_lock<std::mutex>* lock) { lock->lock(); };
  held.unlock();
  const std::unique_ptr<std::unique_lock<std::mutex>, decltype(relock)> guard(&held, relock);
  return call();
}

/// Rank 0's loop: plan, run, commit, deliver. One thread at a time uses it, apart from
/// `cached_tokens`.
class EngineCore {
 public:
  struct Parts {
    Executor& executor;
    Metrics& metrics;
    OutputQueue& output_queue;
    const Tokenizer* tokenizer = nullptr;
    Logger log;
    CacheEventSink on_cache_events;
    /// Called whenever the figures may have changed, before any output that could reveal it.
    std::function<void(const SchedulerFigures&)> on_figures;
    Roofline work;  ///< What a step costs, for the metrics.
    std::function<const std::string&()> fingerprint;
    Proposer* proposer = nullptr;  ///< Where a model drafts.
  };

  /// Unless it is open, new requests are held back.
  enum class Gate {
    open,
    finishing,  ///< The others run to their end, and cannot be paused.
    shut,       ///< No step is planned.
  };

  EngineCore(const SchedulerConfig& config, Parts parts);

  void add(Submission&& submission);
  void cancel(RequestId request) { end(request, FinishReason::cancelled, {}); }
  void set_paused(RequestId request, bool paused);
  void resume_all();
  /// Ends every request, and delivers their last outputs.
  void end_all(FinishReason reason, const std::string& error);

  void set_gate(Gate gate);
  /// Ends every request with this error, and those that come later, until it is given none.
  void refuse_all(const std::string& error);
  /// Empties the prefix cache, and takes the blocks of `running` requests. No step is in flight.
  void clear_cache(bool running);

  /// Forgets an unfinished request, and gives what is left of it.
  std::optional<Request> extract(RequestId request);
  int cached_tokens(const Task& lookup) const;
  /// Between steps: runs `change` on the prefix cache.
  void change_cache(const std::function<void(BlockTables&)>& change) {
    const std::scoped_lock lock(cache_mutex_);
    change(scheduler_.tables());
  }

  bool has_work() const {
    return (gate_ != Gate::shut && scheduler_.has_work()) || !outputs_.empty();
  }
  /// Keeps the ranks busy, and waits for their oldest step. Throws if a rank fails. `held` guards
  /// this object, and is released while the ranks run, so that `end_all` works even if they hang.
  void step(std::unique_lock<std::mutex>& held);
  /// Waits for the steps in flight and delivers their outputs, but plans no other.
  void finish_steps(std::unique_lock<std::mutex>& held);

 private:
  struct Held {
    Submission submission;
    bool paused = false;
  };

  void start(Submission&& submission);
  /// Does nothing for a request that is not held back.
  void release(RequestId request);
  SchedulerConfig with_parts(SchedulerConfig config);
  const StepPlan* plan();
  void finish_step(std::unique_lock<std::mutex>& held, Clock::time_point start);
  void settle_samples(std::unique_lock<std::mutex>& held);
  void propose(std::unique_lock<std::mutex>& held);
  void note_start(const StepPlan& plan);
  void commit(const StepResult& result);
  void end(RequestId request, FinishReason reason, const std::string& error);
  void publish_figures() const;
  void deliver();
  void deliver(Output output);
  void deliver_cache_events();

  Parts parts_;
  /// Held wherever the prefix cache may change, and never while the ranks or the host's code run.
  mutable std::mutex cache_mutex_;
  MaskPool masks_;
  BlockAges block_ages_;
  Scheduler scheduler_;
  std::vector<CacheEvent> cache_events_;
  std::unordered_map<RequestId, RequestState> requests_;
  std::deque<int> tokens_in_flight_;
  Clock::duration latest_step_{};
  std::vector<Output> outputs_;
  Gate gate_ = Gate::open;
  std::map<RequestId, Held> held_;
  uint64_t held_tokens_ = 0;
  std::string refusal_;
};

}  // namespace lockstep
