#include "kernels/cuda/queue.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "core/fail.h"
#include "kernels/cuda/check.h"

namespace lockstep::cuda {
namespace {

constexpr double kMebibyte = 1 << 20;

int attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device), "cudaDeviceGetAttribute");
  return value;
}

}  // namespace

Buffer allocate_device(int device, size_t bytes) {
  if (bytes == 0) return {};
  select_device(device);
  void* data = nullptr;
  const cudaError_t status = cudaMalloc(&data, bytes);
  if (status == cudaErrorMemoryAllocation) {
    const MemoryInfo memory = memory_info();
    fail(
        "GPU {} is out of memory: {:.1f} MiB more are needed, but {:.1f} of its {:.1f} MiB are "
        "free; use more ranks, a smaller model or a smaller cache, or stop what else runs there",
        device, bytes / kMebibyte, memory.free / kMebibyte, memory.total / kMebibyte);
  }
  check(status, "cudaMalloc");
  return {static_cast<std::byte*>(data), [device](std::byte* memory) {
            cudaSetDevice(device);
            cudaFree(memory);
          }};
}

Buffer allocate_pinned(int device, size_t bytes) {
  if (bytes == 0) return {};
  select_device(device);
  void* data = nullptr;
  const cudaError_t status = cudaHostAlloc(&data, bytes, cudaHostAllocMapped);
  if (status == cudaErrorMemoryAllocation) {
    fail("the host cannot pin {:.1f} MiB more for GPU {}; free some of its memory",
         bytes / kMebibyte, device);
  }
  check(status, "cudaHostAlloc");
  return {static_cast<std::byte*>(data), [device](std::byte* memory) {
            cudaSetDevice(device);
            cudaFreeHost(memory);
          }};
}

void select_device(int device) { check(cudaSetDevice(device), "cudaSetDevice"); }

MemoryInfo memory_info() {
  MemoryInfo memory;
  check(cudaMemGetInfo(&memory.free, &memory.total), "cudaMemGetInfo");
  return memory;
}

Queue::Queue(int device, cudaStream_t stream)
    : device_(device),
      stream_(stream),
      multiprocessors_(attribute(cudaDevAttrMultiProcessorCount, device)),
      shared_per_multiprocessor_(attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device)) {}

Queue::Queue(int device) : Queue(device, nullptr) {
  select_device(device);
  check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
  own_stream_.reset(stream_);
  own_scratch_ = allocate_device(device, scratch_bytes());
  own_counters_ = allocate_device(device, counter_bytes());
  check(cudaMemsetAsync(own_counters_.get(), 0, counter_bytes(), stream_), "cudaMemsetAsync");
}

int Queue::resident_blocks(int shared_bytes, int most) const {
  constexpr int kReservedPerBlock = 1024;
  const int fitting = shared_per_multiprocessor_ / (shared_bytes + kReservedPerBlock);
  return multiprocessors_ * std::clamp(fitting, 1, most);
}

// On an H100 this is twice what cuBLASLt asks for, and lets each multiprocessor sample from a copy
// of 128k logits.
size_t Queue::scratch_bytes() const { return static_cast<size_t>(multiprocessors_) << 19; }

Buffer Queue::scratch(size_t bytes) const {
  if (bytes == 0) return {};
  if (own_scratch_ && bytes <= scratch_bytes()) return {own_scratch_.get(), [](std::byte*) {}};
  return allocate_in_order(bytes);
}

// Work is split only until it fills the chip, so a few for each resident block are enough.
size_t Queue::counter_bytes() const { return size_t{16} * multiprocessors_ * sizeof(unsigned); }

Buffer Queue::counters(size_t count) const {
  const size_t bytes = count * sizeof(unsigned);
  if (bytes == 0) return {};
  if (own_counters_ && bytes <= counter_bytes()) return {own_counters_.get(), [](std::byte*) {}};
  Buffer fresh = allocate_in_order(bytes);
  check(cudaMemsetAsync(fresh.get(), 0, bytes, stream_), "cudaMemsetAsync");
  return fresh;
}

Buffer Queue::allocate_in_order(size_t bytes) const {
  void* data = nullptr;
  const cudaError_t status = cudaMallocAsync(&data, bytes, stream_);
  if (status == cudaErrorMemoryAllocation) {
    fail("GPU {} has no room for {:.1f} MiB of scratch memory; free some, or use fewer splits",
         device_, bytes / kMebibyte);
  }
  check(status, "cudaMallocAsync");
  return {static_cast<std::byte*>(data),
          [stream = stream_](std::byte* memory) { cudaFreeAsync(memory, stream); }};
}

bool Queue::capturing() const {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream_, &status), "cudaStreamIsCapturing");
  return status != cudaStreamCaptureStatusNone;
}

CudaEvent::CudaEvent(const Queue& queue) : queue_(queue) {
  select_device(queue.device());
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDefault), "cudaEventCreateWithFlags");
  event_.reset(event);
}

// On a thread with no device, destroying the event would make a context on device 0.
CudaEvent::~CudaEvent() { cudaSetDevice(queue_.device()); }

void CudaEvent::record() {
  select_device(queue_.device());
  check(cudaEventRecord(event_.get(), queue_.stream()), "cudaEventRecord");
}

// cudaEventSynchronize would wait for ever behind a collective whose peer has gone.
void CudaEvent::wait(const std::function<void()>& poll) {
  using namespace std::chrono_literals;
  select_device(queue_.device());
  const auto start = std::chrono::steady_clock::now();
  for (;;) {
    const cudaError_t status = cudaEventQuery(event_.get());
    if (status != cudaErrorNotReady) check(status, "work on the GPU");
    // Also after the end, since an aborted collective ends too, and leaves garbage.
    if (poll) poll();
    if (status == cudaSuccess) return;
    if (std::chrono::steady_clock::now() - start < 2ms) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(20us);
    }
  }
}

double CudaEvent::seconds_since(const Event& earlier) const {
  select_device(queue_.device());
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, static_cast<const CudaEvent&>(earlier).event_.get(),
                             event_.get()),
        "cudaEventElapsedTime");
  return milliseconds * 1e-3;
}

}  // namespace lockstep::cuda
