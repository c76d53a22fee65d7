#pragma once

#include <lockstep/request.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <iterator>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

namespace lockstep {

/// Keeps outputs until they are polled. Safe to use from many threads.
template <typename Item>
class BasicOutputQueue {
 public:
  /// From now until its last output, or `forget`, there is something to wait for.
  void expect(RequestId request) {
    const std::scoped_lock lock(mutex_);
    expected_.insert(request);
  }

  void forget(RequestId request) {
    const std::scoped_lock lock(mutex_);
    expected_.erase(request);
    arrived_.notify_all();
  }

  void put(Item output) {
    const std::scoped_lock lock(mutex_);
    if (output.last) expected_.erase(output.request);
    outputs_[output.request].push_back(std::move(output));
    arrived_.notify_all();
  }

  /// Those of one request, or of all.
  std::vector<Item> take(std::optional<RequestId> request, std::chrono::milliseconds timeout) {
    // Much more would overflow the clock.
    constexpr std::chrono::milliseconds kLongest = std::chrono::years(100);
    std::unique_lock lock(mutex_);
    const auto ready = [&] {
      return request ? outputs_.contains(*request) || !expected_.contains(*request)
                     : !outputs_.empty();
    };
    if (timeout.count() > 0) arrived_.wait_for(lock, std::min(timeout, kLongest), ready);
    const auto [first, end] =
        request ? outputs_.equal_range(*request) : std::pair(outputs_.begin(), outputs_.end());
    std::vector<Item> taken;
    for (auto each = first; each != end; ++each) {
      std::ranges::move(each->second, std::back_inserter(taken));
    }
    outputs_.erase(first, end);
    return taken;
  }

 private:
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::map<RequestId, std::vector<Item>> outputs_;
  std::set<RequestId> expected_;
};

using OutputQueue = BasicOutputQueue<Output>;

}  // namespace lockstep
