#include "tests/cuda_emulator/device/queue.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "tests/cuda_emulator/device/memory.h"
#include "tests/cuda_emulator/settings.h"

namespace lockstep::emulator {

namespace {

thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

}  // namespace

struct Queue::Captures {
  std::mutex mutex;
  std::map<const Queue*, Capture> open;
};

Queue::Captures& Queue::captures() {
  static auto* const captures = new Captures;
  return *captures;
}

std::shared_ptr<Queue> Queue::of(cudaStream_t handle) {
  if (handle != nullptr && handle != cudaStreamLegacy) return StreamHandles::get(handle);
  return std::make_shared<Queue>(Device::current().legacy_stream());
}

std::shared_ptr<Queue> Queue::on_current_device(cudaStream_t handle) {
  auto queue = of(handle);
  require(&queue->device() == &Device::current(), cudaErrorInvalidResourceHandle,
          "the stream is on device {}, but the current device is {}", queue->device().ordinal(),
          Device::current().ordinal());
  return queue;
}

void Queue::submit(const Operation& operation) {
  device().throw_if_faulted();
  {
    const std::lock_guard lock(captures().mutex);
    if (const auto entry = captures().open.find(this); entry != captures().open.end()) {
      require(!entry->second.spoiled, cudaErrorStreamCaptureInvalidated, "");
      entry->second.spoiled =
          device().count_captured() == captured_before_failure(device().physical_index());
      require(!entry->second.spoiled, cudaErrorStreamCaptureUnsupported, "");
      entry->second.graph.push_back(operation);
      return;
    }
  }
  device().push(*stream_, operation);
}

Milestone Queue::end() {
  refuse_under_capture("waiting for a stream");
  if (stream_ == device().legacy_stream()) return device().push(*stream_, {[] {}});
  return stream_->end();
}

void Queue::close() {
  stream_->close();
  const std::lock_guard lock(captures().mutex);
  captures().open.erase(this);
}

void Queue::begin_capture(cudaStreamCaptureMode mode) {
  require(stream_ != device().legacy_stream(), cudaErrorStreamCaptureUnsupported,
          "the legacy stream cannot be captured");
  const std::lock_guard lock(captures().mutex);
  const bool added =
      captures().open.emplace(this, Capture{mode, std::this_thread::get_id()}).second;
  require(added, cudaErrorIllegalState, "the stream is already being captured");
}

Graph Queue::end_capture() {
  const std::lock_guard lock(captures().mutex);
  auto entry = captures().open.extract(this);
  require(!entry.empty(), cudaErrorIllegalState, "the stream is not being captured");
  Capture& capture = entry.mapped();
  require(
      capture.mode == cudaStreamCaptureModeRelaxed || capture.thread == std::this_thread::get_id(),
      cudaErrorStreamCaptureWrongThread, "another thread began the capture");
  require(!capture.spoiled, cudaErrorStreamCaptureInvalidated, "");
  return std::move(capture.graph);
}

cudaStreamCaptureStatus Queue::capture_status() const {
  const std::lock_guard lock(captures().mutex);
  const auto entry = captures().open.find(this);
  if (entry == captures().open.end()) return cudaStreamCaptureStatusNone;
  return entry->second.spoiled ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
}

void Queue::refuse_under_capture(std::string_view what) {
  const std::lock_guard lock(captures().mutex);
  const auto entry = captures().open.find(this);
  if (entry == captures().open.end()) return;
  entry->second.spoiled = true;
  refuse(cudaErrorStreamCaptureUnsupported, "{} is not allowed under capture", what);
}

void Queue::refuse_unsafe_call() {
  const std::lock_guard lock(captures().mutex);
  for (auto& [queue, capture] : captures().open) {
    const bool own = capture.thread == std::this_thread::get_id();
    const cudaStreamCaptureMode loosest = std::max(capture.mode, thread_mode);
    if (loosest == cudaStreamCaptureModeRelaxed) continue;
    if (loosest == cudaStreamCaptureModeThreadLocal && !own) continue;
    capture.spoiled = true;
    refuse(cudaErrorStreamCaptureUnsupported, "not allowed while {} thread captures a stream",
           own ? "this" : "another");
  }
}

cudaStreamCaptureMode Queue::exchange_thread_mode(cudaStreamCaptureMode mode) {
  return std::exchange(thread_mode, mode);
}

void require_memory(const void* address, size_t bytes, int owner, std::string_view name) {
  const AddressSpace& memory = AddressSpace::instance();
  if (bytes == 0 || (memory.owner(address) == owner && memory.allocated(address, bytes))) return;
  refuse(cudaErrorInvalidValue, "{} must lie in {}, but is {}", name,
         owner == kPinned ? "pinned memory" : fmt::format("device {}'s memory", owner),
         memory.describe(address, bytes));
}

void require_live(const void* address, size_t bytes) {
  const AddressSpace& memory = AddressSpace::instance();
  if (bytes == 0 || memory.owner(address) == kPageable || memory.usable(address)) return;
  refuse(cudaErrorIllegalAddress, "queued work uses {}", memory.describe(address, bytes));
}

}  // namespace lockstep::emulator
