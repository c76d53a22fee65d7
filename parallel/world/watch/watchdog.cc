#include "parallel/world/watch/watchdog.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <utility>

namespace lockstep {

Watchdog::Watchdog(Config config)
    : config_(std::move(config)),
      first_rank_(static_cast<int>(std::ranges::find_if(config_.ranks, std::identity()) -
                                   config_.ranks.begin())),
      alarm_(config_.ranks[first_rank_]->alarm()),
      period_(std::min(config_.timeout / 20, 0.25)),
      pulses_(config_.ranks.size()),
      history_(static_cast<int>(pulses_.size())) {
  for (int rank = 0; rank < std::ssize(pulses_); ++rank) {
    if (!config_.lifeline || !hears(first_rank_, rank)) pulses_[rank].activity = Activity::unseen;
  }
  thread_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
}

void Watchdog::stop() {
  thread_.request_stop();
  if (thread_.joinable()) thread_.join();
}

void Watchdog::run(const std::stop_token& stop) {
  using Seconds = std::chrono::duration<double>;
  pthread_setname_np(pthread_self(), "lockstep-watch");
  try {
    for (auto last = std::chrono::steady_clock::now();
         !alarm_.raised() && !stop.stop_requested();) {
      const auto now = std::chrono::steady_clock::now();
      // Time in which this thread could not run counts against nobody, so a job that is suspended
      // as a whole goes on afterwards.
      examine(std::min(Seconds(now - std::exchange(last, now)).count(), 2 * period_));
      alarm_.sleep(Seconds(period_), stop);
    }
  } catch (const std::exception& error) {
    alarm_.raise(error.what());
  }
  const bool failed = alarm_.raised();
  if (config_.lifeline) {
    config_.lifeline->close(failed ? alarm_.reason() : "", failed ? 1 : config_.timeout);
  }
  if (failed) config_.on_failure(alarm_.reason());
}

void Watchdog::examine(double seconds) {
  for (size_t rank = 0; rank < pulses_.size(); ++rank) {
    if (!config_.ranks[rank]) continue;
    const uint64_t beats = pulses_[rank].beats + 1;
    pulses_[rank] = config_.ranks[rank]->read();
    pulses_[rank].beats = beats;
  }
  if (config_.lifeline) config_.lifeline->exchange(pulses_);
  history_.add(pulses_, seconds);

  // A pulse is seen up to two periods after its moment: one at each end of the lifeline.
  if (const std::string found = fault(config_.timeout - 2 * period_); !found.empty()) {
    fail("{} (--step-timeout is {} s)", found, config_.timeout);
  }
}

std::string Watchdog::fault(double seconds) const {
  std::string found = history_.silence(seconds);
  // Rank 0 sees more than the others, so they leave hangs to it if it can tell them.
  const bool judges = first_rank_ == 0 || !config_.lifeline;
  return found.empty() && judges ? history_.hang(seconds) : found;
}

}  // namespace lockstep
