#include "tests/cuda_emulator/simt/race_detector.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace lockstep::emulator {

void RaceDetector::start_launch() {
  launch_time_ = ++now_;
  handovers_.clear();
}

void RaceDetector::block_barrier() {
  block_time_ = ++now_;
  taken_by_all_ = taken_.size();
}

void RaceDetector::device_fence(int thread) {
  fenced_thread_ = thread;
  fenced_until_ = block_time_;
  if (thread != atomic_thread_) return;
  for (const Handover& handover : handovers_) {
    if (handover.word == atomic_word_) taken_.push_back(handover.stretch);
  }
}

void RaceDetector::note_atomic(int thread, const void* word) {
  atomic_thread_ = thread;
  atomic_word_ = word;
  if (thread == fenced_thread_) handovers_.push_back({word, {block_start_time_, fenced_until_}});
}

bool RaceDetector::taken_over(const Trace& trace) const {
  return std::any_of(taken_.data(), taken_.data() + taken_by_all_, [&](const Stretch& stretch) {
    return trace.time >= stretch.begin && trace.time < stretch.end;
  });
}

void RaceDetector::start_block(size_t shared_bytes) {
  fenced_thread_ = atomic_thread_ = -1;
  taken_.clear();
  lines_.resize(std::max(lines_.size(), ceil_div(shared_bytes, kLineBytes)));
  bytes_.resize(lines_.size() * kLineBytes);
  block_barrier();
  block_start_time_ = now_;
}

inline bool RaceDetector::by_other_warp(const Trace& trace, int thread) const {
  return trace.time >= block_time_ &&
         (trace.other_warps || static_cast<int>(trace.thread) / kWarpSize != thread / kWarpSize);
}

inline bool RaceDetector::by_other_lane(const Trace& trace, int thread) const {
  return trace.time >= std::max(block_time_, warp_times_[thread / kWarpSize]) &&
         (trace.other_lanes || static_cast<int>(trace.thread) != thread);
}

inline std::optional<RaceDetector::Conflict> RaceDetector::note(int thread, Access kind, Cell& cell,
                                                                uint64_t since) const {
  for (const Access earlier : {Access::read, Access::write, Access::atomic}) {
    if (earlier == kind && kind != Access::write) continue;
    const Trace& trace = cell[static_cast<int>(earlier)];
    if (trace.time >= since && trace.time < block_start_time_ && !taken_over(trace)) {
      return Conflict{earlier, std::nullopt, true};
    }
    if (by_other_warp(trace, thread) || by_other_lane(trace, thread)) {
      if (trace.other_lanes || trace.other_warps) return Conflict{earlier, std::nullopt};
      return Conflict{earlier, static_cast<int>(trace.thread)};
    }
  }
  Trace& trace = cell[static_cast<int>(kind)];
  trace = {now_, static_cast<uint64_t>(thread), by_other_lane(trace, thread),
           by_other_warp(trace, thread)};
  return std::nullopt;
}

std::optional<RaceDetector::Conflict> RaceDetector::note_shared(int thread, Access kind,
                                                                size_t offset, size_t bytes) {
  for (const size_t end = offset + bytes; offset < end;) {
    Line& line = lines_[offset / kLineBytes];
    const size_t line_start = offset / kLineBytes * kLineBytes;
    const size_t stop = std::min(end, line_start + kLineBytes);
    // A split from before the last barrier has lapsed, with everything in it.
    if (line.split_time < block_time_) {
      if (stop - offset == kLineBytes) {
        if (const auto conflict = note(thread, kind, line.whole, block_start_time_))
          return conflict;
        offset = stop;
        continue;
      }
      std::fill_n(&bytes_[line_start], kLineBytes, line.whole);
      line.split_time = now_;
    }
    for (; offset < stop; ++offset) {
      if (const auto conflict = note(thread, kind, bytes_[offset], block_start_time_)) {
        return conflict;
      }
    }
  }
  return std::nullopt;
}

std::optional<RaceDetector::Conflict> RaceDetector::note_global(int thread, Access kind,
                                                                const void* address) {
  if (kind == Access::atomic) note_atomic(thread, address);
  const uint64_t hash = reinterpret_cast<uintptr_t>(address) * 0x9E3779B97F4A7C15ULL;
  GlobalSlot& slot = global_[hash >> (64 - kGlobalSlotBits)];
  if (slot.address != address) slot = {.address = address};
  return note(thread, kind, slot.cell, launch_time_);
}

}  // namespace lockstep::emulator
