#pragma once

#include <cstddef>
#include <memory>

#include "kernels/backend.h"

namespace lockstep::cpu {

/// Pages become resident when they are first touched. Whole huge pages inside the buffer are asked
/// for as such, except for `Memory::cache`.
Buffer allocate(size_t bytes, Memory kind);

class ThreadPool;

/// Lays small weight matrices side by side, so that they share huge pages.
class WeightArena {
 public:
  std::shared_ptr<std::byte> take(size_t bytes);
  /// Has each thread fault in huge pages of its own, for what was taken and a little beyond.
  /// Threads that fill a small matrix together would all wait for the same one.
  void fault_in(ThreadPool& pool);

 private:
  std::shared_ptr<std::byte[]> chunk_;
  size_t used_ = 0;
  size_t resident_ = 0;
};

/// Scratch memory for one operation at a time. It only grows, so a steady step allocates nothing.
class Workspace {
 public:
  /// What it held before is lost.
  template <typename T>
  T* reserve(size_t count) {
    grow(count * sizeof(T));
    return reinterpret_cast<T*>(buffer_.get());
  }

 private:
  void grow(size_t bytes);

  Buffer buffer_;
  size_t capacity_ = 0;
};

}  // namespace lockstep::cpu
