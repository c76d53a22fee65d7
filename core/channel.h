#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <utility>

namespace lockstep {

/// Hands values from the engine's thread, which must never wait, to another.
template <typename T>
class Channel {
 public:
  void send(T value) {
    const std::scoped_lock lock(mutex_);
    values_.push_back(std::move(value));
    sent_.notify_one();
  }

  /// The oldest value, or nothing if none comes in time.
  std::optional<T> receive(std::chrono::milliseconds timeout) {
    std::unique_lock lock(mutex_);
    if (values_.empty() && timeout.count() > 0) sent_.wait_for(lock, timeout);
    if (values_.empty()) return std::nullopt;
    T value = std::move(values_.front());
    values_.pop_front();
    return value;
  }

 private:
  std::mutex mutex_;
  std::condition_variable sent_;
  std::deque<T> values_;
};

}  // namespace lockstep
