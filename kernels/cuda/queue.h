#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>
#include <memory>

#include "kernels/backend.h"
#include "kernels/cuda/handle.h"

namespace lockstep::cuda {

/// Makes a device this thread's current one. A back end leaves it so: going back to device 0, where
/// every thread starts, would make a context there.
void select_device(int device);

struct MemoryInfo {
  size_t free = 0;
  size_t total = 0;
};

/// Of the current device.
MemoryInfo memory_info();

/// Throws, with the numbers, if there is not enough.
Buffer allocate_device(int device, size_t bytes);
/// Host memory, which kernels may also use at the same address.
Buffer allocate_pinned(int device, size_t bytes);

/// A stream, and what a kernel's launch needs to know of its device.
class Queue {
 public:
  /// With a stream and scratch memory of its own.
  explicit Queue(int device);
  /// On the caller's stream.
  Queue(int device, cudaStream_t stream);

  int device() const { return device_; }
  cudaStream_t stream() const { return stream_; }
  int multiprocessors() const { return multiprocessors_; }
  /// How many blocks run at once on the device, if registers allow `most` on a multiprocessor.
  int resident_blocks(int shared_bytes, int most) const;

  /// Memory for the work that is queued while the buffer lives. A queue with its own scratch
  /// memory gives the same to all, so hold one at a time.
  Buffer scratch(size_t bytes) const;
  /// Up to this size, a queue with its own scratch memory allocates none.
  size_t scratch_bytes() const;

  /// `count` words for `arrives_last`, which are 0 when the next work runs.
  Buffer counters(size_t count) const;

  bool capturing() const;

 private:
  Buffer allocate_in_order(size_t bytes) const;
  size_t counter_bytes() const;

  int device_;
  cudaStream_t stream_;
  int multiprocessors_;
  int shared_per_multiprocessor_;
  Handle<cudaStream_t, cudaStreamDestroy> own_stream_;
  Buffer own_scratch_;
  Buffer own_counters_;
};

class CudaEvent final : public Event {
 public:
  explicit CudaEvent(const Queue& queue);
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;
  ~CudaEvent() override;

  void record() override;
  void wait(const std::function<void()>& poll) override;
  double seconds_since(const Event& earlier) const override;

 private:
  const Queue& queue_;
  Handle<cudaEvent_t, cudaEventDestroy> event_;
};

}  // namespace lockstep::cuda
