#pragma once

#include <lockstep/engine.h>

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "runtime/engine/engine_core.h"

namespace lockstep {

/// Takes calls from any thread, and runs an `EngineCore` in turns: on a thread of its own, or on
/// whichever of the host's calls `step`.
class EngineDriver {
 public:
  EngineDriver(Rank& rank, const SchedulerConfig& config, EngineCore::Parts parts,
               const EngineOptions& options);
  ~EngineDriver() { stop(); }

  /// Cancels what is unfinished, and waits for the thread. False if a turn is stuck in the ranks
  /// after a failure: then this object must never be destroyed, but it calls the host no more.
  bool stop();
  /// Ends every request with this error, from any thread, even while a turn hangs in the ranks.
  void fail_with(const std::string& failure);

  /// Numbers the tasks, and queues all or none.
  std::vector<RequestId> submit(std::vector<Task> tasks, std::span<Request> requests);
  void cancel(RequestId request);
  void set_paused(RequestId request, bool paused);
  void drain();
  bool step();
  std::optional<Request> extract(RequestId request);
  EngineStats stats() const;
  int cached_tokens(const Task& lookup) const { return core_.cached_tokens(lookup); }
  DeviceLimits measure_limits();

 private:
  /// What has been asked for since the last turn.
  struct Inbox {
    std::vector<Submission> submissions;
    uint64_t tokens = 0;  ///< In those submissions.
    std::vector<RequestId> cancellations;
    std::vector<std::function<void(std::unique_lock<std::mutex>& core_lock)>> errands;

    bool empty() const { return submissions.empty() && cancellations.empty() && errands.empty(); }
  };

  EngineCore::Parts watched(EngineCore::Parts parts);
  void run();
  bool claim_turn();
  bool take_turn(bool steps);
  Inbox take_inbox();
  void close(const std::string& failure);
  template <typename Errand>
  auto between_steps(const char* call, Errand errand);

  bool stopped() const { return stopping_ || !failure_.empty(); }
  void require_running() const;
  void require_no_callback(const char* call) const;

  Rank& rank_;
  RankGroup& ranks_;
  Outbox& outbox_;
  Logger log_;
  size_t max_queued_;
  bool own_thread_;

  // The two locks are taken in this order.
  std::atomic<std::thread::id> turn_holder_;
  std::mutex core_mutex_;
  EngineCore core_;

  mutable std::mutex mutex_;
  std::condition_variable wake_;
  std::condition_variable idle_;
  Inbox inbox_;
  RequestId last_id_ = 0;
  SchedulerFigures figures_;
  std::optional<Clock::time_point> turn_start_;  ///< Whoever sets it has the turn.
  bool has_work_ = false;                        ///< Whether the core had any after the last turn.
  uint64_t turns_claimed_ = 0;
  uint64_t turns_taken_ = 0;
  bool draining_ = false;
  bool stopping_ = false;
  bool closed_ = false;  ///< Every request has had its last output.
  std::string failure_;

  std::thread thread_;
};

}  // namespace lockstep
