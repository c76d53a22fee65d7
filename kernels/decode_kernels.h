#pragma once

#include "kernels/layer_args.h"
#include "kernels/sample_args.h"

namespace lockstep {

/// Where the arrays of `SampleArgs` are that have no bound on their size.
struct SampleTables {
  const TokenAdjustment* adjustments = nullptr;
  const uint32_t* masks = nullptr;
};

/// What a `Backend` also is if launches cost it time, so that a decode step takes few of them and
/// can be replayed whole.
class DecodeKernels {
 public:
  virtual ~DecodeKernels() = default;

  /// `rotate_and_cache` and then `attend`, though the queries may stay unturned in `qkv`. Each
  /// sequence has at most one query, and reads no slot that another one writes.
  virtual void rotate_and_attend(const RotateAndCacheArgs& rotation, const AttendArgs& args) = 0;
  /// Reads `tables`, in device memory, when the work runs. So what they name may move between the
  /// replays of that work.
  virtual void sample_with(const SampleArgs& args, const SampleTables* tables) = 0;
};

}  // namespace lockstep
