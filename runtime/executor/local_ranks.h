#pragma once

#include <lockstep/options.h>

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "parallel/world/links.h"

namespace lockstep {

class Watchdog;

/// How long a thread has to notice a failure and end. After that it counts as stuck, and is left.
inline constexpr std::chrono::seconds kTimeToUnwind{2};

/// The ranks that live in this process: the calling thread's, and without a launcher all the
/// others, as threads. A watchdog looks after them.
class LocalRanks {
 public:
  /// Starts `run` on a thread for each of the other ranks. If it throws, all ranks are aborted.
  /// A thread that is stuck outlives this object, so `run` must own what it uses.
  LocalRanks(const EngineOptions& options, const std::function<void(const Links&)>& run);
  /// Waits for those threads, but not for ever. While an exception unwinds, it aborts them first.
  ~LocalRanks();

  const Links& own() const;
  bool failed() const;

  /// Has a failure go to `handler`, just before `on_failure`, or at once if there has been one.
  void notify(std::function<void(const std::string&)> handler);
  /// When this returns, neither of the two is running, and neither will be called.
  void notify_nobody();
  /// For when no step can follow. If there has been a failure, it has been reported on return.
  void stop_watching();
  /// Runs `work`, which may be stuck for ever, on a thread that is treated like the ranks'.
  void spawn(std::function<void()> work);

 private:
  struct Shared;

  void join_processes(const EngineOptions& options);
  void start_threads(const EngineOptions& options, const std::function<void(const Links&)>& run);
  void report(const std::string& failure) noexcept;
  void end_threads();

  std::shared_ptr<Shared> shared_;
  double timeout_ = 0;
  std::vector<std::thread> threads_;

  std::mutex handlers_mutex_;
  std::function<void(const std::string&)> handler_;
  std::function<void(std::string_view)> on_failure_;
  std::unique_ptr<Watchdog> watchdog_;
};

}  // namespace lockstep
