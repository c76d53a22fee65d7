#pragma once

#include <span>
#include <string>
#include <vector>

#include "parallel/world/watch/pulse.h"

namespace lockstep {

/// Works out from a series of pulses whether the ranks are stuck, and which one is at fault. It has
/// no clock and no thread.
class PulseHistory {
 public:
  explicit PulseHistory(int ranks) : ranks_(ranks) {}

  /// Every rank's pulse, `seconds` after the last ones.
  void add(std::span<const Pulse> pulses, double seconds);

  // Each gives the fault that has lasted for `seconds`, or an empty string.

  /// A process that does not run, or is not heard.
  std::string silence(double seconds) const;
  /// A step that does not move on.
  std::string hang(double seconds) const;

 private:
  /// The times are since the last change in the pulse's numbers.
  struct Record {
    Pulse pulse;
    double silent = 0;
    double still = 0;
    double unresponsive = 0;
  };

  std::string list(Activity activity, const char* joint) const;

  std::vector<Record> ranks_;
};

}  // namespace lockstep
