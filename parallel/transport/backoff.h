#pragma once

#include <chrono>
#include <thread>

namespace lockstep {

/// The early part of a wait for another rank. A rank with a core of its own arrives within
/// microseconds, so we spin; one that shares our core cannot arrive until we yield.
class Backoff {
 public:
  /// Spins or yields once. False when it is time for the caller to sleep instead.
  bool pause() {
    const auto elapsed = waited();
    if (elapsed > kSpin && elapsed < kYield) std::this_thread::yield();
    return elapsed < kYield;
  }

  std::chrono::nanoseconds waited() const { return std::chrono::steady_clock::now() - start_; }

 private:
  static constexpr std::chrono::microseconds kSpin{10};
  static constexpr std::chrono::microseconds kYield{1000};

  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

/// Adds its own lifetime to a total.
class Stopwatch {
 public:
  explicit Stopwatch(double& seconds) : seconds_(seconds) {}
  Stopwatch(const Stopwatch&) = delete;
  ~Stopwatch() {
    seconds_ += std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  double& seconds_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace lockstep
