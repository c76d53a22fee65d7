#include "runtime/mask_pool.h"

#include <pthread.h>

#include <algorithm>
#include <system_error>

namespace lockstep {
namespace {

constexpr std::chrono::milliseconds kQuick{2};
constexpr std::chrono::milliseconds kLongestWait = 2 * kQuick;
constexpr size_t kSlowGroupsKept = 256;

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
    strands_.push_back({.group = group, .slow = std::erase(slow_groups_, group) > 0});
    by_group_[group] = std::prev(strands_.end());
    work_.notify_one();
  }
  by_group_[group]->masks.emplace_back(mask);
}

void MaskPool::await_quick() {
  std::unique_lock lock(mutex_);
  const auto only_slow = [&] { return std::ranges::all_of(strands_, &Strand::slow); };
  if (only_slow() || done_.wait_for(lock, kLongestWait, only_slow)) return;
  for (Strand& strand : strands_) strand.slow |= strand.running;
}

void MaskPool::await_any() {
  std::unique_lock lock(mutex_);
  if (!strands_.empty()) done_.wait_for(lock, kLongestWait);
}

// Half of the threads stay free for the quick ones.
MaskPool::Strands::iterator MaskPool::next_strand() {
  return std::ranges::find_if(strands_, [&](const Strand& strand) {
    return !strand.running && (!strand.slow || running_slow_ < most_threads_ / 2);
  });
}

void MaskPool::work() {
  pthread_setname_np(pthread_self(), "lockstep-masks");
  std::unique_lock lock(mutex_);
  while (true) {
    work_.wait(lock, [&] { return stopping_ || next_strand() != strands_.end(); });
    if (stopping_) return;
    const auto strand = next_strand();
    const bool slow = strand->slow;
    std::shared_ptr<TokenMask> mask = strand->masks.front().lock();
    strand->masks.pop_front();
    strand->running = true;
    running_slow_ += slow;
    lock.unlock();
    const Clock::time_point start = Clock::now();
    if (mask) mask->compute();
    mask.reset();
    const Clock::duration took = Clock::now() - start;
    lock.lock();
    running_slow_ -= slow;
    finish(strand, took);
  }
}

void MaskPool::finish(Strands::iterator strand, Clock::duration took) {
  strand->running = false;
  strand->spent += took;
  const bool slow = strand->spent > kQuick;
  if (!strand->masks.empty()) {
    strand->slow |= slow;
    strands_.splice(strands_.end(), strands_, strand);
    if (!strand->slow) return;
  } else {
    if (slow) slow_groups_.push_back(strand->group);
    if (slow_groups_.size() > kSlowGroupsKept) slow_groups_.pop_front();
    by_group_.erase(strand->group);
    strands_.erase(strand);
  }
  work_.notify_one();
  done_.notify_all();
}

}  // namespace lockstep
