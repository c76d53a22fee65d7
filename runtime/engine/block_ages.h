#pragma once

#include <algorithm>
#include <vector>

#include "kvcache/block_allocator.h"
#include "monitoring/metrics.h"
#include "runtime/engine/request_state.h"

namespace lockstep {

/// Times the lives of a sample of the pool's blocks, for the metrics. The scheduler has no clock.
class BlockAges {
 public:
  BlockAges(int pool_blocks, Metrics& metrics)
      : stride_(std::max(1, pool_blocks / kSampled)),
        times_(pool_blocks / stride_ + 1),
        metrics_(metrics) {}

  void note(BlockId block, BlockChange change) {
    if (block % stride_ != 0) return;
    Times& times = times_[block / stride_];
    const Clock::time_point now = Clock::now();
    const double unused = seconds_between(times.used, now);
    if (change == BlockChange::allocated) times.allocated = now;
    if (change == BlockChange::reused) metrics_.record_block_reuse(unused);
    if (change == BlockChange::evicted) {
      metrics_.record_block_eviction(seconds_between(times.allocated, now), unused);
    }
    times.used = now;
  }

 private:
  static constexpr int kSampled = 1024;

  struct Times {
    Clock::time_point allocated;
    Clock::time_point used;
  };

  int stride_;
  std::vector<Times> times_;
  Metrics& metrics_;
};

}  // namespace lockstep
