#include "parallel/transport/cuda/side_stream.h"

#include "kernels/cuda/check.h"

namespace lockstep::cuda {

SideStream::SideStream(const Queue& queue) : queue_(queue) {
  // The most urgent, so that a collective's few blocks do not queue behind a product's many. CUDA
  // clamps the number to its range.
  constexpr int kPriority = -100;
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, kPriority),
        "cudaStreamCreateWithPriority");
  stream_.reset(stream);
  for (Marker* marker : {&ready_, &done_[0], &done_[1]}) {
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreateWithFlags");
    marker->reset(event);
  }
}

SideStream::~SideStream() { cudaSetDevice(queue_.device()); }

cudaStream_t SideStream::begin() {
  check(cudaEventRecord(ready_.get(), queue_.stream()), "cudaEventRecord");
  check(cudaStreamWaitEvent(stream_.get(), ready_.get(), 0), "cudaStreamWaitEvent");
  return stream_.get();
}

void SideStream::end() {
  check(cudaEventRecord(done_[ended_++ % done_.size()].get(), stream_.get()), "cudaEventRecord");
}

void SideStream::await_oldest() {
  check(cudaStreamWaitEvent(queue_.stream(), done_[awaited_++ % done_.size()].get(), 0),
        "cudaStreamWaitEvent");
}

}  // namespace lockstep::cuda
