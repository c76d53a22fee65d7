#pragma once

// What every user of MPI here needs.

#include <mpi.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <thread>

#include "core/fail.h"
#include "parallel/transport/backoff.h"

namespace lockstep {

/// Throws if an MPI call did not succeed.
inline void check_mpi(int status, const char* call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  fail("{} failed: {}", call, text.data());
}

/// MPI ends the process on almost any call after this.
inline bool finalised() {
  int ended = 0;
  MPI_Finalized(&ended);
  return ended != 0;
}

/// Tests `done` until it holds, and says whether it did. MPI's own waits spin, and cannot give up.
/// `goes_on` is asked before each nap, with the seconds so far, and may throw.
template <typename Done, typename GoesOn>
bool nap_until(const Done& done, const GoesOn& goes_on) {
  for (Backoff backoff; !done();) {
    if (backoff.pause()) continue;
    if (!goes_on(std::chrono::duration<double>(backoff.waited()).count())) return false;
    // Naps grow with the wait, so they add little to a short one and an idle rank costs little.
    constexpr std::chrono::nanoseconds kLongestNap = std::chrono::milliseconds(16);
    std::this_thread::sleep_for(std::min(backoff.waited() / 64, kLongestNap));
  }
  return true;
}

/// A duplicate of a communicator, whose errors come back to the caller.
class OwnComm {
 public:
  explicit OwnComm(MPI_Comm parent) {
    check_mpi(MPI_Comm_dup(parent, &comm_), "MPI_Comm_dup");
    MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN);
    MPI_Comm_rank(comm_, &rank_);
    MPI_Comm_size(comm_, &size_);
  }
  OwnComm(const OwnComm&) = delete;
  ~OwnComm() {
    if (!abandoned_ && !finalised()) MPI_Comm_free(&comm_);
  }

  MPI_Comm get() const { return comm_; }
  int rank() const { return rank_; }
  int size() const { return size_; }

  /// It is never freed: that takes all ranks, and messages may still be on their way.
  void abandon() { abandoned_ = true; }
  bool abandoned() const { return abandoned_; }

 private:
  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 1;
  std::atomic<bool> abandoned_ = false;
};

}  // namespace lockstep
