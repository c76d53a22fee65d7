#include "parallel/world/watch/pulse_history.h"

#include <fmt/format.h>

#include <algorithm>

namespace lockstep {

void PulseHistory::add(std::span<const Pulse> pulses, double seconds) {
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    Record& record = ranks_[rank];
    const Pulse& last = record.pulse;
    const Pulse& next = pulses[rank];
    const bool moved = next.stages != last.stages || next.cpu_time != last.cpu_time;
    record.silent = next.beats != last.beats ? 0 : record.silent + seconds;
    record.still = moved ? 0 : record.still + seconds;
    record.unresponsive = moved || next.polls != last.polls ? 0 : record.unresponsive + seconds;
    record.pulse = next;
  }
}

std::string PulseHistory::silence(double seconds) const {
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    if (ranks_[rank].pulse.activity == Activity::unseen || ranks_[rank].silent < seconds) continue;
    return fmt::format("rank {} gives no sign of life: it is stopped, dead or cut off", rank);
  }
  return {};
}

std::string PulseHistory::hang(double seconds) const {
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    if (ranks_[rank].pulse.activity == Activity::computing && ranks_[rank].still >= seconds) {
      return fmt::format("rank {} hangs in a step", rank);
    }
    // A download wakes its thread only once a second, and a GPU's driver may be as still.
    constexpr double kLeastWhileLoading = 5;
    if (ranks_[rank].pulse.activity == Activity::loading &&
        ranks_[rank].still >= std::max(seconds, kLeastWhileLoading)) {
      return fmt::format("rank {} hangs while loading: a file system or a GPU does not answer",
                         rank);
    }
  }

  // A wait is no fault while any rank moves on.
  const auto waits = [](const Record& each) { return each.pulse.activity == Activity::waiting; };
  const auto moves = [&](const Record& each) {
    return each.pulse.activity != Activity::unseen && each.still < seconds;
  };
  if (std::ranges::none_of(ranks_, waits) || std::ranges::any_of(ranks_, moves)) return {};

  // The ranks that only wait keep polling, which the one that they wait for does not.
  const auto worst = std::ranges::max_element(ranks_, {}, [&](const Record& each) {
    const bool rests = &each == ranks_.data() && each.pulse.activity == Activity::idle;
    return rests || each.pulse.activity == Activity::unseen ? 0 : each.unresponsive;
  });
  if (const auto rank = worst - ranks_.begin(); worst->unresponsive >= seconds / 2) {
    if (waits(*worst)) return fmt::format("rank {} hangs in a collective or a call to a GPU", rank);
    if (rank > 0) return fmt::format("rank {} takes no orders: it hangs, or does not follow", rank);
  }
  const std::string unseen = list(Activity::unseen, " or ");
  if (!unseen.empty()) {
    return fmt::format("{} waits in vain for {}", list(Activity::waiting, " and "), unseen);
  }
  return fmt::format("{} cannot finish a step: a GPU or the network hangs",
                     list(Activity::waiting, " and "));
}

std::string PulseHistory::list(Activity activity, const char* joint) const {
  std::string text;
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    if (ranks_[rank].pulse.activity != activity) continue;
    text += fmt::format("{}rank {}", text.empty() ? "" : joint, rank);
  }
  return text;
}

}  // namespace lockstep
