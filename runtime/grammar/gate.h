#pragma once

#include <condition_variable>
#include <list>
#include <mutex>
#include <stop_token>

#include "runtime/grammar/budget.h"

namespace lockstep::grammar {

// Lets so many threads through at a time, in the order that they came.
class Gate {
 public:
  explicit Gate(int places) : free_(places) {}

  // Holds a place while it lives. Throws if a stop is requested while it waits for one.
  class Pass {
   public:
    Pass(Gate& gate, const std::stop_token& stop) : gate_(gate) {
      std::unique_lock lock(gate.mutex_);
      const auto own = gate.line_.emplace(gate.line_.end());
      const bool passes =
          own->wait(lock, stop, [&] { return gate.free_ > 0 && own == gate.line_.begin(); });
      gate.line_.erase(own);
      gate.free_ -= passes;
      gate.wake_first();
      if (!passes) abandon();
    }
    Pass(const Pass&) = delete;
    ~Pass() {
      const std::scoped_lock lock(gate_.mutex_);
      ++gate_.free_;
      gate_.wake_first();
    }

   private:
    Gate& gate_;
  };

 private:
  void wake_first() {
    if (free_ > 0 && !line_.empty()) line_.front().notify_one();
  }

  std::mutex mutex_;
  std::list<std::condition_variable_any> line_;  // One for each thread that waits.
  int free_;
};

}  // namespace lockstep::grammar
