#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <optional>

#include "core/arithmetic.h"
#include "core/range.h"

namespace lockstep::cpu {

/// Some panels of a matmul's weights, for one block of its rows.
struct Claim {
  int block = 0;
  Range panels;
};

/// Hands out each block's panels in runs that shrink as the work runs out. Long runs stream well,
/// and short ones let threads of unequal speed finish together.
class PanelQueue {
 public:
  struct Work {
    int blocks = 0;
    int panels = 0;
    // The panels in a claim. The end of a block may cut one shorter.
    int64_t least = 1;
    int64_t most = INT32_MAX;
  };

  PanelQueue(const Work& work, int threads)
      : work_(work),
        total_(int64_t{work.blocks} * work.panels),
        threads_(std::min<int64_t>(threads, ceil_div(total_, work.least))) {}

  /// How many threads there is work for.
  int threads() const { return static_cast<int>(threads_); }

  std::optional<Claim> claim() {
    for (int64_t first = next_; first < total_;) {
      const int64_t left = total_ - first;
      const int64_t wanted = threads_ == 1 ? left : std::max(left / (2 * threads_), work_.least);
      const auto panel = static_cast<int>(first % work_.panels);
      const auto count = std::min<int64_t>({wanted, work_.most, work_.panels - panel});
      if (next_.compare_exchange_weak(first, first + count)) {
        return Claim{static_cast<int>(first / work_.panels),
                     {.first = panel, .count = static_cast<int>(count)}};
      }
    }
    return std::nullopt;
  }

 private:
  alignas(64) std::atomic<int64_t> next_ = 0;
  Work work_;
  int64_t total_;
  int64_t threads_;
};

}  // namespace lockstep::cpu
