#include "runtime/engine/mask_pool.h"

#include <pthread.h>

#include <algorithm>
#include <system_error>

#include "core/thread_time.h"

namespace lockstep {
namespace {

constexpr std::chrono::milliseconds kQuick{2};
constexpr std::chrono::milliseconds kLongestWait = 2 * kQuick;
constexpr size_t kLateGroupsKept = 1024;

}  // namespace

MaskPool::MaskPool() : most_threads_(std::clamp(std::thread::hardware_concurrency() / 2, 2U, 8U)) {}

MaskPool::~MaskPool() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  work_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void MaskPool::run(const std::shared_ptr<TokenMask>& mask) {
  const std::scoped_lock lock(mutex_);
  const RequestId group = mask->group();
  try {
    if (threads_.size() < std::min(most_threads_, strands_.size() + !by_group_.contains(group))) {
      threads_.emplace_back([this] { work(); });
    }
  } catch (const std::system_error&) {
    if (threads_.empty()) return mask->compute();
  }
  if (!by_group_.contains(group)) {
    const auto late = late_groups_.extract(group);
    strands_.push_back({.group = group, .before = late ? late.mapped() : Pace()});
    by_group_[group] = std::prev(strands_.end());
    work_.notify_one();
  }
  by_group_[group]->masks.emplace_back(mask);
}

void MaskPool::await_quick(std::chrono::nanoseconds spare) {
  std::unique_lock lock(mutex_);
  if (strands_.empty()) return;
  done_.wait_for(lock, spare, [&] { return std::ranges::all_of(strands_, &Strand::heavy); });
  const auto only_late = [&] { return std::ranges::all_of(strands_, &Strand::late); };
  if (done_.wait_for(lock, kLongestWait, only_late)) return;
  for (Strand& strand : strands_) strand.before.late = true;
}

void MaskPool::await_any() {
  std::unique_lock lock(mutex_);
  if (!strands_.empty()) done_.wait_for(lock, kLongestWait);
}

// Half of the threads stay free for the quick ones.
MaskPool::Strands::iterator MaskPool::next_strand() {
  return std::ranges::find_if(strands_, [&](const Strand& strand) {
    return !strand.running && (!strand.heavy() || running_heavy_ < most_threads_ / 2);
  });
}

void MaskPool::work() {
  pthread_setname_np(pthread_self(), "lockstep-masks");
  std::unique_lock lock(mutex_);
  while (true) {
    work_.wait(lock, [&] { return stopping_ || next_strand() != strands_.end(); });
    if (stopping_) return;
    const auto strand = next_strand();
    const bool heavy = strand->heavy();
    std::shared_ptr<TokenMask> mask = strand->masks.front().lock();
    strand->masks.pop_front();
    strand->running = true;
    running_heavy_ += heavy;
    lock.unlock();
    const std::chrono::nanoseconds start = thread_time();
    if (mask) mask->compute();
    mask.reset();
    const std::chrono::nanoseconds took = thread_time() - start;
    lock.lock();
    running_heavy_ -= heavy;
    finish(strand, took);
  }
}

void MaskPool::finish(Strands::iterator strand, std::chrono::nanoseconds took) {
  strand->running = false;
  strand->spent += took;
  strand->now = {.late = strand->spent > kQuick, .heavy = strand->now.heavy || took > kQuick};
  if (!strand->masks.empty()) {
    strands_.splice(strands_.end(), strands_, strand);
    if (!strand->now.late) return;
  } else {
    if (strand->now.late) late_groups_[strand->group] = strand->now;
    if (late_groups_.size() > kLateGroupsKept) late_groups_.erase(late_groups_.begin());
    by_group_.erase(strand->group);
    strands_.erase(strand);
  }
  work_.notify_one();
  done_.notify_all();
}

}  // namespace lockstep
