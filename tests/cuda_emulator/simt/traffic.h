#pragma once

#include <cstddef>
#include <cstdint>
#include <unordered_map>

#include "tests/cuda_emulator/simt/thread.h"

namespace lockstep::emulator {

/// Counts a launch's use of global memory, with reads and writes apart.
class Traffic {
 public:
  /// A block starts, or passes a barrier.
  void start_stretch() { ++stretch_; }
  void note(const void* address, size_t bytes, Access kind);
  void note_shared_atomic() { ++shared_atomics_; }

  /// Whole sectors, once for each stretch that uses them: a block's cache serves the repeats.
  size_t moved_bytes() const { return moved_bytes_; }
  /// Each byte once.
  size_t least_bytes() const { return least_bytes_; }
  size_t shared_atomics() const { return shared_atomics_; }

 private:
  static constexpr size_t kSectorBytes = 32;

  struct Sector {
    uint64_t stretch = 0;
    uint32_t used_bytes = 0;  ///< A bit for each.
  };

  std::unordered_map<uintptr_t, Sector> sectors_[2];
  uint64_t stretch_ = 0;
  size_t moved_bytes_ = 0;
  size_t least_bytes_ = 0;
  size_t shared_atomics_ = 0;
};

}  // namespace lockstep::emulator
