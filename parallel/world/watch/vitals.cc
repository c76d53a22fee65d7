#include "parallel/world/watch/vitals.h"

#include <pthread.h>

#include <utility>

namespace lockstep {
namespace {

/// There is one writer, so this needs no locked instruction.
void count(std::atomic<uint64_t>& counter) {
  counter.store(counter.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
}

bool needs_cpu(Activity activity) {
  return activity == Activity::computing || activity == Activity::loading;
}

class WatchedCommunicator final : public Communicator {
 public:
  WatchedCommunicator(std::unique_ptr<Communicator> inner, Vitals& vitals)
      : inner_(std::move(inner)), vitals_(vitals) {}

  int rank() const override { return inner_->rank(); }
  int size() const override { return inner_->size(); }
  double seconds() const override { return inner_->seconds(); }
  void abort(const std::string& reason) noexcept override { inner_->abort(reason); }

  void all_reduce(void* data, size_t count, DType type) override {
    collective([&] { inner_->all_reduce(data, count, type); });
  }

  void gather(const void* from, void* to, size_t bytes) override {
    collective([&] { inner_->gather(from, to, bytes); });
  }

  void broadcast(void* data, size_t bytes) override {
    collective([&] { inner_->broadcast(data, bytes); });
  }

  void check() override {
    abort_on_alarm([&] {
      vitals_.poll();
      inner_->check();
    });
  }

 private:
  /// Outside a step a rank may wait for any time: for an order, or for another's download.
  template <typename Call>
  void collective(const Call& call) {
    abort_on_alarm([&] {
      const Activity outer = vitals_.activity();
      const bool idle = outer == Activity::idle || outer == Activity::loading;
      const Vitals::Stage stage(vitals_, idle ? Activity::idle : Activity::waiting);
      call();
    });
  }

  /// A GPU's queue may be stuck in a collective, and the caller's destructors may wait for it.
  template <typename Call>
  void abort_on_alarm(const Call& call) {
    try {
      call();
    } catch (...) {
      if (vitals_.alarm().raised()) inner_->abort(vitals_.alarm().reason());
      throw;
    }
  }

  std::unique_ptr<Communicator> inner_;
  Vitals& vitals_;
};

}  // namespace

Vitals::Stage::Stage(Vitals& vitals, Activity activity)
    : vitals_(vitals), outer_(vitals.activity()) {
  vitals.alarm_.check();
  if (needs_cpu(activity)) {
    clockid_t clock = 0;
    pthread_getcpuclockid(pthread_self(), &clock);
    vitals.clock_.store(clock, std::memory_order_relaxed);
  }
  vitals.change_to(activity);
}

void Vitals::change_to(Activity activity) {
  activity_.store(activity, std::memory_order_release);
  count(stages_);
}

void Vitals::poll() {
  count(polls_);
  alarm_.check();
}

Pulse Vitals::read() const {
  Pulse pulse{.stages = stages_, .polls = polls_, .activity = activity_};
  timespec time{};
  if (needs_cpu(pulse.activity) && clock_gettime(clock_, &time) == 0) {
    pulse.cpu_time = time.tv_sec * uint64_t{1'000'000'000} + time.tv_nsec;
  }
  return pulse;
}

std::unique_ptr<Communicator> watched(std::unique_ptr<Communicator> inner, Vitals& vitals) {
  return std::make_unique<WatchedCommunicator>(std::move(inner), vitals);
}

}  // namespace lockstep
