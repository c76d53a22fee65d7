#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "parallel/world/watch/pulse.h"

namespace lockstep {

/// Joins the watchdogs of a job's processes, apart from the collectives, which may be stuck. Rank 0
/// hears all the others, and they hear rank 0. One thread makes all the calls.
class Lifeline {
 public:
  virtual ~Lifeline() = default;

  /// Sends this rank's pulse, and updates those that it hears, without waiting. Throws with the
  /// reason if a rank has failed, or is known to be dead.
  virtual void exchange(std::span<Pulse> pulses) = 0;
  /// The last call. It gives the others the failure, if there is one, and waits for them for at
  /// most `seconds`.
  virtual void close(const std::string& failure, double seconds) noexcept = 0;
};

inline bool hears(int rank, int other) { return (rank == 0) != (other == 0); }

/// The size of the zeroed region of a lifeline within one host.
size_t lifeline_region_bytes(int ranks);
/// A lifeline over a region that every rank has mapped. It notices a death at once.
std::unique_ptr<Lifeline> make_shared_lifeline(std::shared_ptr<void> region, int rank);

}  // namespace lockstep
