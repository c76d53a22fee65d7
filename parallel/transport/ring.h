#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

namespace lockstep {

using Message = std::vector<std::byte>;

/// One rank's place in a ring, round which messages in host memory go one way and in order. A long
/// wait calls the `poll` that it was made with, which may throw.
class Ring {
 public:
  virtual ~Ring() = default;

  /// To the next rank. It never waits, so a part may leave only during a later call.
  virtual void send(Message message) = 0;
  /// Waits until what was sent needs this rank no more.
  virtual void flush() = 0;
  /// Waits for a message from the rank before.
  virtual Message receive() = 0;
};

/// A ring of `count` threads, in which each sends to the place before its own.
std::vector<std::unique_ptr<Ring>> make_thread_ring(int count,
                                                    const std::function<void(int place)>& poll);

}  // namespace lockstep
