#include <pthread.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <utility>

#include "core/fail.h"
#include "parallel/world/watch/lifeline.h"

namespace lockstep {
namespace {

/// Its rank writes it, and the others read it.
struct alignas(128) Seat {
  /// Held from before the first beat until the rank leaves. The kernel frees it if the rank dies.
  pthread_mutex_t life;
  std::atomic<uint64_t> beats, stages, cpu_time, polls;
  std::atomic<Activity> activity;
  std::atomic<bool> failed;
  std::array<char, 2048> failure;
};

bool has_died(Seat& seat) {
  if (seat.beats == 0) return false;
  const int status = pthread_mutex_trylock(&seat.life);
  if (status == EOWNERDEAD) pthread_mutex_consistent(&seat.life);
  if (status != EOWNERDEAD && status != 0) return false;
  pthread_mutex_unlock(&seat.life);
  return seat.activity != Activity::unseen;
}

class SharedLifeline final : public Lifeline {
 public:
  SharedLifeline(std::shared_ptr<void> region, int rank)
      : region_(std::move(region)), seats_(static_cast<Seat*>(region_.get())), rank_(rank) {}

  void exchange(std::span<Pulse> pulses) override {
    show(pulses[rank_]);
    for (int rank = 0; rank < std::ssize(pulses); ++rank) {
      if (!hears(rank_, rank)) continue;
      Seat& seat = seats_[rank];
      if (seat.failed) fail("{}", seat.failure.data());
      if (has_died(seat)) fail("rank {} has died; the launcher's log may say why", rank);
      pulses[rank] = {seat.beats, seat.stages, seat.cpu_time, seat.polls, seat.activity};
    }
  }

  void close(const std::string& failure, double /*seconds*/) noexcept override {
    Seat& own = seats_[rank_];
    failure.copy(own.failure.data(), own.failure.size() - 1);
    own.failed = !failure.empty();
    own.activity = Activity::unseen;
    if (own.beats > 0) pthread_mutex_unlock(&own.life);
  }

 private:
  void show(const Pulse& pulse) {
    Seat& own = seats_[rank_];
    if (own.beats == 0) take_seat(own);
    own.stages = pulse.stages;
    own.cpu_time = pulse.cpu_time;
    own.polls = pulse.polls;
    own.activity = pulse.activity;
    own.beats = pulse.beats;
  }

  static void take_seat(Seat& seat) {
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&seat.life, &attributes);
    pthread_mutexattr_destroy(&attributes);
    pthread_mutex_lock(&seat.life);
  }

  std::shared_ptr<void> region_;
  Seat* seats_;
  int rank_;
};

}  // namespace

size_t lifeline_region_bytes(int ranks) { return ranks * sizeof(Seat); }

std::unique_ptr<Lifeline> make_shared_lifeline(std::shared_ptr<void> region, int rank) {
  return std::make_unique<SharedLifeline>(std::move(region), rank);
}

}  // namespace lockstep
