#pragma once

#include <cstdint>

namespace lockstep {

enum class Activity : uint32_t {
  idle,       ///< Between steps, or waiting for a download or for others to load: any time.
  computing,  ///< In a step, on the CPU.
  waiting,    ///< In a step, for other ranks or for a GPU.
  unseen,     ///< It has left, or this process does not hear from it.
  loading,    ///< At work on its own share of the start-up.
};

/// A rank at one moment. Of the numbers, only a change means anything.
struct Pulse {
  uint64_t beats = 0;     ///< Its process runs.
  uint64_t stages = 0;    ///< It has begun or finished a step or a collective.
  uint64_t cpu_time = 0;  ///< It computes or loads. Otherwise this is 0, since a wait may spin.
  uint64_t polls = 0;     ///< It waits, and would notice the end of the wait.
  Activity activity = Activity::idle;
};

}  // namespace lockstep
