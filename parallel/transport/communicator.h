#pragma once

#include <lockstep/dtype.h>

#include <cstddef>
#include <string>

namespace lockstep {

/// Collectives among the ranks of a job, which all make the same calls in the same order. A host
/// communicator works on host memory and returns when done. A device's works on its memory, and
/// joins the back end's queue.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// Sums in place.
  virtual void all_reduce(void* data, size_t count, DType type) = 0;
  /// Rank 0 receives `bytes` from each rank, in rank order; its `from` may be its `to`. The others'
  /// `to` is unused.
  virtual void gather(const void* from, void* to, size_t bytes) = 0;
  /// From rank 0 to all.
  virtual void broadcast(void* data, size_t bytes) = 0;

  /// Throws if a queued collective has failed.
  virtual void check() {}
  /// Gives up, so that no rank waits for this one for ever.
  virtual void abort(const std::string& reason) noexcept = 0;

  /// The time that finished collectives took so far, waiting for other ranks included.
  virtual double seconds() const = 0;
};

}  // namespace lockstep
