#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/scheduling/token_mask.h"

namespace lockstep {

/// Computes token masks on threads of its own, which start when they are first needed. A step waits
/// for the quick masks and goes on without the slow ones, so those delay only their own requests.
class MaskPool {
 public:
  MaskPool();
  ~MaskPool();

  /// A mask that nobody else holds when its turn comes is left out.
  void run(const std::shared_ptr<TokenMask>& mask);
  /// Waits a few milliseconds at most for the masks of groups that have not been late, and up to
  /// `spare` for those that were late only by their number.
  void await_quick(std::chrono::nanoseconds spare);
  /// Waits a few milliseconds at most, for any one mask.
  void await_any();

 private:
  /// How a group's masks have been of late.
  struct Pace {
    bool late = false;   ///< Together they took too long for a step to wait.
    bool heavy = false;  ///< So did a single one.
  };
  /// One group's masks, which run one at a time.
  struct Strand {
    RequestId group = 0;
    Pace before;  ///< When it last had masks.
    Pace now;
    std::deque<std::weak_ptr<TokenMask>> masks;
    std::chrono::nanoseconds spent{};
    bool running = false;

    bool late() const { return before.late || now.late; }
    bool heavy() const { return before.heavy || now.heavy; }
  };
  using Strands = std::list<Strand>;

  void work();
  Strands::iterator next_strand();
  void finish(Strands::iterator strand, std::chrono::nanoseconds took);

  const size_t most_threads_;
  std::mutex mutex_;
  std::condition_variable work_;
  std::condition_variable done_;
  Strands strands_;  ///< Those with masks, in turn.
  std::map<RequestId, Strands::iterator> by_group_;
  std::map<RequestId, Pace> late_groups_;  ///< The newest of those whose strands ended late.
  size_t running_heavy_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace lockstep
