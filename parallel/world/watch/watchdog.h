#pragma once

#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "parallel/world/watch/lifeline.h"
#include "parallel/world/watch/pulse_history.h"
#include "parallel/world/watch/vitals.h"

namespace lockstep {

/// A thread that raises the alarm when a rank dies, stops or hangs. Every wait for another rank
/// polls the alarm, and that is how collectives time out.
class Watchdog {
 public:
  struct Config {
    /// One for each rank of the job; null for those of other processes. They share one alarm.
    std::vector<const Vitals*> ranks;
    /// Without it, this process sees only how long its own ranks wait.
    std::unique_ptr<Lifeline> lifeline;
    double timeout = 0;  ///< In seconds.
    /// Called once, on the watchdog's thread, whoever raised the alarm.
    std::function<void(const std::string& reason)> on_failure;
  };

  explicit Watchdog(Config config);

  /// Tells the other processes that this one leaves, and waits for the thread. So does the
  /// destructor.
  void stop();

 private:
  void run(const std::stop_token& stop);
  void examine(double seconds);
  std::string fault(double seconds) const;

  Config config_;
  int first_rank_;  ///< Of those in this process.
  Alarm& alarm_;
  double period_;
  std::vector<Pulse> pulses_;
  PulseHistory history_;
  std::jthread thread_;
};

}  // namespace lockstep
