#include "launch/dialects/response_store.h"

#include <algorithm>
#include <utility>

namespace lockstep::dialects {
namespace {

uint64_t bytes_of(const StoredResponse& response) {
  constexpr uint64_t kOverhead = 512;
  return kOverhead + response.history.size() + response.body.size();
}

}  // namespace

void ResponseStore::put(Key key, StoredResponse response) {
  const uint64_t bytes = bytes_of(response);
  if (bytes > max_bytes_) return;
  response.history.shrink_to_fit();
  response.body.shrink_to_fit();
  Order added = {std::make_shared<const StoredResponse>(std::move(response))};

  const std::scoped_lock lock(mutex_);
  Part& own = parts_[key];
  own.places.emplace(added.front()->id, added.begin());
  own.order.splice(own.order.end(), added);
  own.bytes += bytes;
  bytes_ += bytes;
  while (bytes_ > max_bytes_) {
    const auto size = [](const auto& entry) { return entry.second.bytes; };
    Part& fullest = std::ranges::max_element(parts_, {}, size)->second;
    drop(fullest, fullest.order.begin());
  }
}

std::shared_ptr<const StoredResponse> ResponseStore::find(Key key, const std::string& id) {
  const std::scoped_lock lock(mutex_);
  Part& part = parts_[key];
  const auto found = part.places.find(id);
  if (found == part.places.end()) return nullptr;
  part.order.splice(part.order.end(), part.order, found->second);
  return *found->second;
}

std::shared_ptr<const StoredResponse> ResponseStore::latest(Key key) {
  const std::scoped_lock lock(mutex_);
  const Order& order = parts_[key].order;
  return order.empty() ? nullptr : order.back();
}

void ResponseStore::erase(Key key, const std::string& id) {
  const std::scoped_lock lock(mutex_);
  Part& part = parts_[key];
  if (const auto found = part.places.find(id); found != part.places.end())
    drop(part, found->second);
}

void ResponseStore::drop(Part& part, Order::iterator place) {
  const uint64_t bytes = bytes_of(**place);
  part.bytes -= bytes;
  bytes_ -= bytes;
  part.places.erase((*place)->id);
  part.order.erase(place);
}

}  // namespace lockstep::dialects
