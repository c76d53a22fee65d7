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
  /// Waits a few milliseconds at most, for the masks of groups that have not been slow.
  void await_quick();
  /// The same, for any one mask.
  void await_any();

 private:
  using Clock = std::chrono::steady_clock;

  /// One group's masks, which run one at a time.
  struct Strand {
    RequestId group = 0;
    std::deque<std::weak_ptr<TokenMask>> masks;
    Clock::duration spent{};  ///< Since it last had none.
    bool running = false;
    bool slow = false;
  };
  using Strands = std::list<Strand>;

  void work();
  Strands::iterator next_strand();
  void finish(Strands::iterator strand, Clock::duration took);

  const size_t most_threads_;
  std::mutex mutex_;
  std::condition_variable work_;
  std::condition_variable done_;
  Strands strands_;  ///< Those with masks, in turn.
  std::map<RequestId, Strands::iterator> by_group_;
  std::deque<RequestId> slow_groups_;  ///< The latest whose strands ended slow.
  size_t running_slow_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace lockstep
