#pragma once

#include <cstddef>
#include <functional>

#include "kernels/backend.h"

namespace lockstep {

/// What a device's communicator offers for the layers' sums, beyond its collectives.
class SumLane {
 public:
  virtual ~SumLane() = default;

  /// Device memory in which all-reduces are quicker, or null. There is only one, of the same size
  /// on all ranks, and the communicator outlives it. This is no collective call.
  virtual Buffer allocate_sums(size_t bytes) = 0;

  /// The one all-reduce that `sum` makes runs after the back end's work so far, and beside its
  /// later work. At most two may be unfinished, and none while a graph is recorded.
  virtual void begin_beside(const std::function<void()>& sum) = 0;
  /// The back end's later work comes after the oldest of those.
  virtual void finish_oldest() = 0;
};

}  // namespace lockstep
