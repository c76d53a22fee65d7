#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "core/arithmetic.h"
#include "kernels/backend.h"

namespace lockstep {

/// An array that has a place both in staging memory and on the device.
template <typename T>
struct Mirrored {
  std::span<T> host;
  T* device = nullptr;
};

/// Lays a step's arrays end to end, so that one copy moves them all. Steps take turns on two
/// staging buffers, since the last step's copy may not have run yet. They share the device's,
/// which is used in queue order.
class StepBuffer {
 public:
  explicit StepBuffer(Backend& backend) : backend_(backend) {}

  template <typename T>
  static constexpr size_t bytes_for(size_t count) {
    return round_up(count * sizeof(T), 16);
  }

  size_t capacity() const { return capacity_; }
  /// Moves the buffers, so nothing may be in flight.
  void reserve(size_t bytes) {
    for (Buffer& staging : staging_) staging = backend_.allocate(bytes, Memory::staging);
    device_ = backend_.allocate(bytes, Memory::device);
    capacity_ = bytes;
  }

  void begin(uint64_t step) {
    host_ = staging_[step % 2].get();
    used_ = 0;
  }

  template <typename T>
  Mirrored<T> add(size_t count) {
    const Mirrored<T> array{{reinterpret_cast<T*>(host_ + used_), count},
                            reinterpret_cast<T*>(device_.get() + used_)};
    used_ += bytes_for<T>(count);
    return array;
  }

  template <typename T>
  const T* add_copy(const std::vector<T>& values) {
    const Mirrored<T> array = add<T>(values.size());
    std::ranges::copy(values, array.host.begin());
    return array.device;
  }

  /// A copy that has at least `count` items.
  template <typename T>
  const T* add_padded(std::span<const T> values, size_t count, const T& padding = {}) {
    const Mirrored<T> array = add<T>(std::max(count, values.size()));
    std::fill(std::ranges::copy(values, array.host.begin()).out, array.host.end(), padding);
    return array.device;
  }

  void upload() const { backend_.upload(host_, device_.get(), used_); }
  void download() const { backend_.download(device_.get(), host_, used_); }

 private:
  Backend& backend_;
  std::array<Buffer, 2> staging_;
  Buffer device_;
  std::byte* host_ = nullptr;
  size_t capacity_ = 0;
  size_t used_ = 0;
};

}  // namespace lockstep
