#pragma once

#include <atomic>
#include <ctime>
#include <memory>

#include "parallel/transport/communicator.h"
#include "parallel/world/watch/alarm.h"
#include "parallel/world/watch/pulse.h"

namespace lockstep {

/// What a rank is doing. The thread that runs the rank writes it, and the watchdog reads it.
class alignas(64) Vitals {
 public:
  /// An activity of the calling thread, for as long as this lives.
  class [[nodiscard]] Stage {
   public:
    /// Throws if the alarm is raised.
    Stage(Vitals& vitals, Activity activity);
    Stage(const Stage&) = delete;
    ~Stage() { vitals_.change_to(outer_); }

   private:
    Vitals& vitals_;
    Activity outer_;
  };

  explicit Vitals(Alarm& alarm) : alarm_(alarm) {}

  Alarm& alarm() const { return alarm_; }
  Activity activity() const { return activity_.load(std::memory_order_relaxed); }
  /// For each turn of a long wait. Throws if the alarm is raised.
  void poll();
  /// Leaves `beats` at 0.
  Pulse read() const;

 private:
  void change_to(Activity activity);

  Alarm& alarm_;
  std::atomic<Activity> activity_ = Activity::idle;
  std::atomic<clockid_t> clock_ = 0;
  std::atomic<uint64_t> stages_ = 0;
  std::atomic<uint64_t> polls_ = 0;
};

/// Shows the collectives of `inner` in `vitals`. Once the alarm is raised it begins none, and
/// aborts `inner` before it throws.
std::unique_ptr<Communicator> watched(std::unique_ptr<Communicator> inner, Vitals& vitals);

}  // namespace lockstep
