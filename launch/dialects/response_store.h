#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>

namespace lockstep::dialects {

/// Each holds its whole conversation, so it outlasts those before it.
struct StoredResponse {
  std::string id;
  std::string history;  ///< What it answered, as JSON.
  std::string body;
};

/// The latest responses, apart for each API key. Safe to use from many threads.
class ResponseStore {
 public:
  using Key = std::optional<size_t>;

  explicit ResponseStore(uint64_t max_bytes) : max_bytes_(max_bytes) {}

  /// Room is made by the key that holds the most, from what it has used least recently.
  void put(Key key, StoredResponse response);
  /// Null if that key has none.
  std::shared_ptr<const StoredResponse> find(Key key, const std::string& id);
  /// The one that the key has put or found last, or null.
  std::shared_ptr<const StoredResponse> latest(Key key);
  void erase(Key key, const std::string& id);

 private:
  using Order = std::list<std::shared_ptr<const StoredResponse>>;

  struct Part {
    Order order;  ///< The least recently used comes first.
    std::unordered_map<std::string, Order::iterator> places;
    uint64_t bytes = 0;
  };

  void drop(Part& part, Order::iterator place);

  const uint64_t max_bytes_;
  std::mutex mutex_;
  std::map<Key, Part> parts_;
  uint64_t bytes_ = 0;
};

/// The part of a store that one request may see. With no store, nothing is kept.
struct Shelf {
  ResponseStore* store = nullptr;
  ResponseStore::Key key;

  std::shared_ptr<const StoredResponse> find(const std::string& id) const {
    return store ? store->find(key, id) : nullptr;
  }
};

}  // namespace lockstep::dialects
