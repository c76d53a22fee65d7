#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "tests/cuda_emulator/simt/thread.h"

namespace lockstep::emulator {

/// Finds accesses by two threads that no barrier orders, even if the order in which they happened
/// to run gave the right answer.
class RaceDetector {
 public:
  struct Conflict {
    Access kind;
    std::optional<int> thread;  ///< Unknown if several threads made that access.
    bool other_block = false;
  };

  void start_launch();
  void start_block(size_t shared_bytes);
  void block_barrier();
  void warp_barrier(int warp) { warp_times_[warp] = ++now_; }
  /// A barrier, a fence and an atomic update hand a block's accesses over. Another block takes them
  /// with an atomic update of the same word, a fence and a barrier.
  void device_fence(int thread);

  /// Notes an access, and returns an earlier one that races with it.
  std::optional<Conflict> note_shared(int thread, Access kind, size_t offset, size_t bytes);
  /// Global memory is too large to shadow, so this compares only where recent accesses start. It
  /// may miss a race, but invents none.
  std::optional<Conflict> note_global(int thread, Access kind, const void* address);

 private:
  static constexpr size_t kLineBytes = 16;
  static constexpr int kGlobalSlotBits = 14;

  /// The latest access of one kind, and whether it stands for others that are still unordered.
  struct Trace {
    uint64_t time : 48;
    uint64_t thread : 14;
    uint64_t other_lanes : 1;
    uint64_t other_warps : 1;
  };
  using Cell = std::array<Trace, 3>;

  /// Most accesses take a whole line, so a line is one cell until a narrower one splits it.
  struct Line {
    Cell whole;
    uint64_t split_time;
  };

  struct GlobalSlot {
    const void* address;
    Cell cell;
  };

  /// The accesses of one block, up to one of its barriers.
  struct Stretch {
    uint64_t begin;
    uint64_t end;
  };

  struct Handover {
    const void* word;
    Stretch stretch;
  };

  void note_atomic(int thread, const void* word);
  bool taken_over(const Trace& trace) const;
  bool by_other_warp(const Trace& trace, int thread) const;
  bool by_other_lane(const Trace& trace, int thread) const;
  /// Traces from before `since` are of other memory, or of an earlier launch.
  std::optional<Conflict> note(int thread, Access kind, Cell& cell, uint64_t since) const;

  uint64_t now_ = 0;
  uint64_t launch_time_ = 0;
  uint64_t block_start_time_ = 0;
  uint64_t block_time_ = 0;  ///< Of its latest barrier.
  std::array<uint64_t, kMaxBlockThreads / kWarpSize> warp_times_{};
  std::vector<Handover> handovers_;
  // Of the running block: its latest fence and atomic update, and what it has taken over.
  int fenced_thread_ = -1;
  uint64_t fenced_until_ = 0;
  int atomic_thread_ = -1;
  const void* atomic_word_ = nullptr;
  std::vector<Stretch> taken_;
  size_t taken_by_all_ = 0;  ///< How many of them a barrier has followed.
  std::vector<Line> lines_;
  std::vector<Cell> bytes_;
  std::vector<GlobalSlot> global_ = std::vector<GlobalSlot>(size_t{1} << kGlobalSlotBits);
};

}  // namespace lockstep::emulator
