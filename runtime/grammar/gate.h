#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <set>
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
      const uint64_t ticket = *gate.line_.insert(gate.tickets_++).first;
      const bool passes = gate.changed_.wait(
          lock, stop, [&] { return gate.free_ > 0 && *gate.line_.begin() == ticket; });
      gate.line_.erase(ticket);
      gate.changed_.notify_all();
      if (!passes) abandon();
      --gate.free_;
    }
    Pass(const Pass&) = delete;
    ~Pass() {
      const std::scoped_lock lock(gate_.mutex_);
      ++gate_.free_;
      gate_.changed_.notify_all();
    }

   private:
    Gate& gate_;
  };

 private:
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::set<uint64_t> line_;
  uint64_t tickets_ = 0;
  int free_;
};

}  // namespace lockstep::grammar
