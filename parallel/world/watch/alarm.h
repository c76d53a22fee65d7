#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <stop_token>
#include <string>

#include "core/fail.h"

namespace lockstep {

/// Why the ranks of this process have given up, if they have. Any thread may use it.
class Alarm {
 public:
  /// The first reason stands, and is returned.
  const std::string& raise(const std::string& reason) {
    const std::scoped_lock lock(mutex_);
    if (!raised_) {
      reason_ = reason;
      raised_ = true;
      rung_.notify_all();
    }
    return reason_;
  }

  bool raised() const { return raised_; }
  /// Only once it is raised.
  const std::string& reason() const { return reason_; }

  void check() const {
    if (raised_) fail("{}", reason_);
  }

  /// Returns early if it is raised, or on a request to stop.
  void sleep(std::chrono::duration<double> time, const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    rung_.wait_for(lock, stop, time, [this] { return raised(); });
  }

 private:
  std::atomic<bool> raised_ = false;
  std::string reason_;
  std::mutex mutex_;
  std::condition_variable_any rung_;
};

}  // namespace lockstep
