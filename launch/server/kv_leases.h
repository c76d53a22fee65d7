#pragma once

#include <lockstep/request.h>

#include <chrono>
#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

namespace lockstep {

/// The prompts whose caches a peer may fetch, each once. They hold no blocks. Any thread may use
/// it.
class KvLeases {
 public:
  using Clock = std::chrono::steady_clock;

  struct Figures {
    size_t open = 0;
    uint64_t expired = 0;  ///< Or dropped to make room.
  };

  explicit KvLeases(std::chrono::duration<double> duration, size_t most_bytes = size_t{64} << 20)
      : duration_(std::chrono::duration_cast<Clock::duration>(duration)), most_bytes_(most_bytes) {}

  /// `key` stands for the API key that the prompt came with. The id is new.
  void grant(std::string id, std::optional<size_t> key, Request lookup) {
    const size_t bytes =
        sizeof(Lease) + lookup.cache_salt.size() + lookup.prompt.capacity() * sizeof(TokenId);
    const std::scoped_lock lock(mutex_);
    by_age_.push_back({id, key, std::move(lookup), Clock::now() + duration_, bytes});
    by_id_.emplace(std::move(id), std::prev(by_age_.end()));
    bytes_ += bytes;
    expire();
  }

  /// Nothing if it has ended, or is another key's.
  std::optional<Request> take(const std::string& id, std::optional<size_t> key) {
    const std::scoped_lock lock(mutex_);
    expire();
    const auto found = by_id_.find(id);
    if (found == by_id_.end() || found->second->key != key) return std::nullopt;
    Request lookup = std::move(found->second->lookup);
    erase(found->second);
    return lookup;
  }

  Figures figures() {
    const std::scoped_lock lock(mutex_);
    expire();
    return {by_age_.size(), expired_};
  }

 private:
  struct Lease {
    std::string id;
    std::optional<size_t> key;
    Request lookup;
    Clock::time_point end;
    size_t bytes = 0;
  };

  void erase(std::list<Lease>::iterator lease) {
    bytes_ -= lease->bytes;
    by_id_.erase(lease->id);
    by_age_.erase(lease);
  }

  void expire() {
    for (; !by_age_.empty() && (bytes_ > most_bytes_ || by_age_.front().end <= Clock::now());
         ++expired_) {
      erase(by_age_.begin());
    }
  }

  const Clock::duration duration_;
  const size_t most_bytes_;
  std::mutex mutex_;
  std::list<Lease> by_age_;
  std::map<std::string, std::list<Lease>::iterator> by_id_;
  size_t bytes_ = 0;
  uint64_t expired_ = 0;
};

}  // namespace lockstep
