#include "kernels/cpu/thread_pool.h"

#include <hwy/cache_control.h>

#include <chrono>
#include <climits>
#include <system_error>
#include <utility>

#include "core/fail.h"
#include "core/futex.h"

namespace lockstep::cpu {
namespace {

// Spinning covers the gap between two operations, and yielding the gap between two steps.
// These are times, since a pause takes 3 cycles on one chip and 140 on another.
constexpr std::chrono::microseconds kSpinTime{40};
constexpr std::chrono::microseconds kYieldTime{1000};
constexpr int kSpinsBetweenClocks = 64;

}  // namespace

template <typename Condition>
void ThreadPool::Bell::wait_until(const Condition& holds) {
  if (holds()) return;
  const auto start = std::chrono::steady_clock::now();
  const auto waited = [start] { return std::chrono::steady_clock::now() - start; };
  do {
    for (int spin = 0; spin < kSpinsBetweenClocks; ++spin) {
      if (holds()) return;
      hwy::Pause();
    }
  } while (waited() < kSpinTime);
  while (waited() < kYieldTime) {
    if (holds()) return;
    std::this_thread::yield();
  }
  // Either the ringer sees this sleeper, or this sleeper sees the condition.
  ++sleepers_;
  for (uint32_t seen = rings_; !holds(); seen = rings_) futex(rings_, FUTEX_WAIT_PRIVATE, seen);
  --sleepers_;
}

void ThreadPool::Bell::ring() {
  if (sleepers_ == 0) return;
  ++rings_;
  futex(rings_, FUTEX_WAKE_PRIVATE, INT_MAX);
}

ThreadPool::ThreadPool(int threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (const std::system_error& error) {
    stop();
    fail("only {} of {} CPU threads could start ({}); ask for fewer threads", size(), threads,
         error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  work_posted_.ring();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::dispatch(const Job& job) {
  if (job.tasks <= 1 || workers_.empty()) {
    for (int task = 0; task < job.tasks; ++task) job.call(job.work, task, 0);
    return;
  }
  unfinished_.store(job.tasks, std::memory_order_relaxed);
  job_ = job;
  unclaimed_ = job.tasks;
  work_posted_.ring();
  drain(0);
  work_done_.wait_until([this] { return unfinished_ == 0; });
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::drain(int thread) {
  int finished = 0;
  for (int left = unclaimed_--; left > 0; left = unclaimed_--) {
    try {
      job_.call(job_.work, job_.tasks - left, thread);
    } catch (...) {
      const std::scoped_lock lock(failure_mutex_);
      if (!failure_) failure_ = std::current_exception();
    }
    ++finished;
  }
  if (finished > 0 && unfinished_.fetch_sub(finished) == finished) work_done_.ring();
}

void ThreadPool::serve(int thread) {
  while (true) {
    work_posted_.wait_until([this] { return unclaimed_ > 0 || stopping_; });
    if (stopping_) return;
    drain(thread);
  }
}

}  // namespace lockstep::cpu
