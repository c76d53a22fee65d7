// The CUDA runtime: allocating, copying and filling memory.

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "tests/cuda_emulator/device/memory.h"
#include "tests/cuda_emulator/device/queue.h"
#include "tests/cuda_emulator/libraries/entry.h"

namespace lockstep::emulator {
namespace {

/// `count` rows of `bytes` each.
struct Extent {
  size_t bytes;
  size_t count;

  size_t span(size_t pitch) const {
    require(pitch >= bytes, cudaErrorInvalidPitchValue, "rows of {} bytes cannot be {} apart",
            bytes, pitch);
    require(count <= 1 || pitch <= INT32_MAX, cudaErrorInvalidPitchValue,
            "a pitch of {} is above the device's limit", pitch);
    return bytes == 0 || count == 0 ? 0 : (count - 1) * pitch + bytes;
  }
};

struct Copy {
  void* to;
  size_t to_pitch;
  const void* from;
  size_t from_pitch;
  Extent extent;

  void operator()() const {
    require_live(to, extent.span(to_pitch));
    require_live(from, extent.span(from_pitch));
    for (size_t row = 0; row < extent.count; ++row) {
      std::memcpy(static_cast<std::byte*>(to) + row * to_pitch,
                  static_cast<const std::byte*>(from) + row * from_pitch, extent.bytes);
    }
  }
};

bool pageable(const void* address) { return AddressSpace::instance().owner(address) == kPageable; }

void check_sides(const Copy& copy, cudaMemcpyKind kind, int device) {
  require(kind >= cudaMemcpyHostToDevice && kind <= cudaMemcpyDefault, cudaErrorInvalidValue,
          "the direction {} is not emulated", static_cast<int>(kind));
  const AddressRange to = {copy.to, copy.extent.span(copy.to_pitch)};
  const AddressRange from = {copy.from, copy.extent.span(copy.from_pitch)};
  const auto check_side = [&](AddressRange side, bool on_host, const char* name) {
    if (kind == cudaMemcpyDefault) on_host = AddressSpace::instance().owner(side.start) >= kPinned;
    if (on_host && side.start != nullptr && pageable(side.start)) return;
    require_memory(side.start, side.size, on_host ? kPinned : device, name);
  };
  check_side(to, kind == cudaMemcpyDeviceToHost, "the destination");
  check_side(from, kind == cudaMemcpyHostToDevice, "the source");
  require(copy.extent.count > 1 || !(to.contains(from.start) || from.contains(to.start)),
          cudaErrorInvalidValue, "the source and the destination overlap");
}

void queue_copy(Copy copy, cudaMemcpyKind kind, cudaStream_t stream) {
  const auto queue = Queue::of(stream);
  check_sides(copy, kind, queue->device().ordinal());
  if (copy.extent.span(copy.to_pitch) == 0) return;
  const auto traced = [device = queue->device().ordinal(), kind](const Copy& made) {
    made();
    const char* name = kind == cudaMemcpyHostToDevice   ? "upload"
                       : kind == cudaMemcpyDeviceToHost ? "download"
                                                        : "copy";
    trace_work(device, name, made.extent.bytes * made.extent.count);
  };
  if (pageable(copy.from)) {
    // The driver stages pageable memory before it returns.
    queue->refuse_under_capture("a copy from pageable memory");
    const size_t row_bytes = copy.extent.bytes;
    auto staged = std::make_shared<std::vector<std::byte>>(copy.extent.span(row_bytes));
    Copy{staged->data(), row_bytes, copy.from, copy.from_pitch, copy.extent}();
    copy.from = staged->data();
    copy.from_pitch = row_bytes;
    queue->submit({[traced, copy, staged] { traced(copy); }});
    return;
  }
  if (pageable(copy.to)) queue->refuse_under_capture("a copy to pageable memory");
  queue->submit({[traced, copy] { traced(copy); }});
  if (pageable(copy.to)) {
    queue->end().wait();
    queue->device().throw_if_faulted();
  }
}

void queue_fill(void* to, size_t pitch, int value, Extent extent, cudaStream_t stream) {
  const auto queue = Queue::of(stream);
  require_memory(to, extent.span(pitch), queue->device().ordinal(), "the destination");
  if (extent.span(pitch) == 0) return;
  queue->submit({[=, device = queue->device().ordinal()] {
    require_live(to, extent.span(pitch));
    trace_work(device, "memset", extent.bytes * extent.count);
    for (size_t row = 0; row < extent.count; ++row) {
      std::memset(static_cast<std::byte*>(to) + row * pitch, value, extent.bytes);
    }
  }});
}

void* allocate_now(int owner, size_t bytes) {
  Queue::refuse_unsafe_call();
  Device::current().throw_if_faulted();
  if (bytes == 0) return nullptr;
  const auto allocation = AddressSpace::instance().allocate(owner, bytes);
  allocation->open();
  return allocation->data();
}

std::shared_ptr<Allocation> release(void* address, bool pinned) {
  AddressSpace& memory = AddressSpace::instance();
  auto allocation =
      (memory.owner(address) == kPinned) == pinned ? memory.release(address) : nullptr;
  require(allocation != nullptr, cudaErrorInvalidValue, "{} does not start a live {} allocation",
          address, pinned ? "pinned" : "device");
  return allocation;
}

void free_now(void* address, bool pinned) {
  Queue::refuse_unsafe_call();
  if (address == nullptr) return;
  const auto allocation = release(address, pinned);
  Device& device = pinned ? Device::current() : Device::at(allocation->owner());
  device.synchronize();
  allocation->close();
  device.throw_if_faulted();
}

/// A device has one pool, whose handle is the device's address.
std::atomic<uint64_t>& pool_attribute(cudaMemPool_t pool, cudaMemPoolAttr name) {
  require(pool != nullptr, cudaErrorInvalidValue, "the pool is null");
  require(name == cudaMemPoolAttrReleaseThreshold, cudaErrorInvalidValue,
          "the pool attribute {} is not emulated", static_cast<int>(name));
  return reinterpret_cast<Device*>(pool)->release_threshold();
}

}  // namespace
}  // namespace lockstep::emulator

using namespace lockstep::emulator;

cudaError_t cudaMalloc(void** address, size_t bytes) {
  return runtime_call([&] { *address = allocate_now(Device::current().ordinal(), bytes); });
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned flags) {
  return runtime_call([&] {
    require((flags & ~(cudaHostAllocPortable | cudaHostAllocMapped)) == 0, cudaErrorInvalidValue,
            "the flags {} are not emulated", flags);
    *address = allocate_now(kPinned, bytes);
  });
}

cudaError_t cudaFree(void* address) {
  return runtime_call([&] { free_now(address, false); });
}

cudaError_t cudaFreeHost(void* address) {
  return runtime_call([&] { free_now(address, true); });
}

cudaError_t cudaMallocAsync(void** address, size_t bytes, cudaStream_t stream) {
  return runtime_call([&] {
    *address = nullptr;
    if (bytes == 0) return;
    const auto queue = Queue::of(stream);
    const auto allocation = AddressSpace::instance().allocate(queue->device().ordinal(), bytes);
    queue->submit({[allocation] { allocation->open(); }});
    *address = allocation->data();
  });
}

cudaError_t cudaFreeAsync(void* address, cudaStream_t stream) {
  return runtime_call([&] {
    if (address == nullptr) return;
    const auto queue = Queue::of(stream);
    queue->submit({[allocation = release(address, false)] { allocation->close(); }});
  });
}

cudaError_t cudaDeviceGetMemPool(cudaMemPool_t* pool, int device) {
  return runtime_call([&] { *pool = reinterpret_cast<cudaMemPool_t>(&Device::at(device)); });
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, cudaMemPoolAttr name, void* value) {
  return runtime_call([&] { *static_cast<uint64_t*>(value) = pool_attribute(pool, name); });
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, cudaMemPoolAttr name, void* value) {
  return runtime_call([&] { pool_attribute(pool, name) = *static_cast<uint64_t*>(value); });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return runtime_call([&] {
    const size_t used = AddressSpace::instance().used_bytes(Device::current().ordinal());
    *total = device_memory_bytes();
    *free = *total - std::min(used, *total);
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return runtime_call([&] { queue_copy({to, bytes, from, bytes, {bytes, 1}}, kind, stream); });
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                              size_t width, size_t height, cudaMemcpyKind kind,
                              cudaStream_t stream) {
  return runtime_call(
      [&] { queue_copy({to, to_pitch, from, from_pitch, {width, height}}, kind, stream); });
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return runtime_call([&] { queue_fill(to, bytes, value, {bytes, 1}, stream); });
}

cudaError_t cudaMemset2DAsync(void* to, size_t pitch, int value, size_t width, size_t height,
                              cudaStream_t stream) {
  return runtime_call([&] { queue_fill(to, pitch, value, {width, height}, stream); });
}
