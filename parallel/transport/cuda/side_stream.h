#pragma once

#include <array>
#include <cstdint>

#include "kernels/cuda/queue.h"

namespace lockstep::cuda {

/// A second stream, for pieces of work that run beside a queue's. Two may be unfinished at once.
class SideStream {
 public:
  /// The queue's device is current, here and in every call.
  explicit SideStream(const Queue& queue);
  SideStream(const SideStream&) = delete;
  SideStream& operator=(const SideStream&) = delete;
  ~SideStream();

  /// Where to queue a piece, which comes after the queue's work so far.
  cudaStream_t begin();
  void end();
  /// The queue's later work comes after the oldest piece.
  void await_oldest();

 private:
  using Marker = Handle<cudaEvent_t, cudaEventDestroy>;

  const Queue& queue_;
  Handle<cudaStream_t, cudaStreamDestroy> stream_;
  Marker ready_;
  std::array<Marker, 2> done_;
  uint64_t ended_ = 0;
  uint64_t awaited_ = 0;
};

}  // namespace lockstep::cuda
