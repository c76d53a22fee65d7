#include <gtest/gtest.h>

#include <future>

#include "parallel/transport/shared_memory.h"
#include "parallel/world/watch/watchdog.h"

namespace lockstep {
namespace {

using enum Activity;

/// What a rank does in each second: its activity, and by how much each number grows.
constexpr Pulse kStopped{.activity = waiting};
constexpr Pulse kResting{.beats = 1, .activity = idle};
constexpr Pulse kAwaitingOrders{.beats = 1, .polls = 1, .activity = idle};
constexpr Pulse kWaiting{.beats = 1, .polls = 1, .activity = waiting};
constexpr Pulse kStuckInCollective{.beats = 1, .activity = waiting};
constexpr Pulse kComputing{.beats = 1, .cpu_time = 1, .activity = computing};
constexpr Pulse kStuckComputing{.beats = 1, .activity = computing};
constexpr Pulse kLoading{.beats = 1, .cpu_time = 1, .activity = loading};
constexpr Pulse kStuckLoading{.beats = 1, .activity = loading};
constexpr Pulse kFeedingGpu{.beats = 1, .stages = 2, .activity = waiting};
constexpr Pulse kUnseen{.activity = unseen};

/// The verdict with a limit of 10 seconds.
std::string after(int seconds, const std::vector<Pulse>& rates) {
  PulseHistory history(static_cast<int>(rates.size()));
  for (uint64_t second = 1; std::cmp_less_equal(second, seconds); ++second) {
    std::vector<Pulse> pulses = rates;
    for (Pulse& pulse : pulses) {
      for (auto* number : {&pulse.beats, &pulse.stages, &pulse.cpu_time, &pulse.polls}) {
        *number *= second;
      }
    }
    history.add(pulses, 1);
  }
  return history.silence(10).empty() ? history.hang(10) : history.silence(10);
}

TEST(PulseHistory, RestAndSlowWorkAreNoFault) {
  EXPECT_EQ(after(1000, {kResting, kAwaitingOrders}), "");
  EXPECT_EQ(after(1000, {kResting, kResting}), "");
  EXPECT_EQ(after(1000, {kWaiting, kComputing, kWaiting}), "");
  EXPECT_EQ(after(1000, {kWaiting, kFeedingGpu}), "");
  EXPECT_EQ(after(1000, {kAwaitingOrders, kLoading, kWaiting}), "");
  EXPECT_EQ(after(1000, {kComputing, kUnseen}), "");
}

TEST(PulseHistory, AFaultCountsFromTheLimitAndNamesItsRank) {
  const std::vector<std::pair<std::vector<Pulse>, std::string>> cases = {
      {{kWaiting, kWaiting, kStopped}, "rank 2 gives no sign of life"},
      {{kResting, kStopped}, "rank 1 gives no sign of life"},
      {{kStuckComputing}, "rank 0 hangs in a step"},
      {{kLoading, kStuckLoading}, "rank 1 hangs while loading"},
      {{kComputing, kStuckComputing}, "rank 1 hangs in a step"},
      {{kWaiting, kStuckInCollective, kWaiting}, "rank 1 hangs in a collective"},
      {{kStuckInCollective, kAwaitingOrders}, "rank 0 hangs in a collective"},
      {{kWaiting, kAwaitingOrders, kResting}, "rank 2 takes no orders"},
      {{kWaiting, kUnseen}, "rank 0 waits in vain for rank 1"},
      {{kWaiting, kAwaitingOrders, kWaiting}, "rank 0 and rank 2 cannot finish a step"}};
  for (const auto& [rates, start] : cases) {
    EXPECT_EQ(after(9, rates), "") << start;
    EXPECT_EQ(after(10, rates).substr(0, start.size()), start);
  }
}

TEST(Watchdog, TimesOutACollectiveThatARankNeverJoins) {
  Alarm alarm;
  Vitals first(alarm);
  Vitals second(alarm);
  std::promise<std::string> reported;
  const Watchdog watchdog({.ranks = {&first, &second},
                           .timeout = 1,
                           .on_failure = [&](const std::string& why) { reported.set_value(why); }});
  auto hosts = make_thread_communicators(2, [&](int) { first.poll(); });
  const auto host = watched(std::move(hosts[0]), first);

  const Vitals::Stage step(first, computing);
  double value = 0;
  EXPECT_THROW(host->all_reduce(&value, 1, DType::float64), Error);
  EXPECT_EQ(reported.get_future().get(),
            "rank 1 takes no orders: it hangs, or does not follow (--step-timeout is 1 s)");
}

TEST(SharedLifeline, TellsADeathFromAFarewell) {
  for (const bool says_farewell : {true, false}) {
    const auto region = map_shared_region(-1, lifeline_region_bytes(2));
    std::vector<Pulse> pulses(2, {.beats = 1});
    // To the kernel, the end of the thread that beats is the same as that of its process.
    std::jthread([&] {
      const auto follower = make_shared_lifeline(region, 1);
      follower->exchange(pulses);
      if (says_farewell) follower->close({}, 1);
    }).join();

    const auto leader = make_shared_lifeline(region, 0);
    if (says_farewell) {
      leader->exchange(pulses);
      EXPECT_EQ(pulses[1].activity, unseen);
    } else {
      EXPECT_THROW(leader->exchange(pulses), Error);
    }
    leader->close({}, 1);
  }
}

}  // namespace
}  // namespace lockstep
