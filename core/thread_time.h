#pragma once

#include <chrono>
#include <ctime>

namespace lockstep {

/// The calling thread's CPU time. Unlike the time of day, it takes no busy machine for slow work.
inline std::chrono::nanoseconds thread_time() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
}

}  // namespace lockstep
