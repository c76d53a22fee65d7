#include "runtime/scheduling/route_cache.h"

#include <algorithm>
#include <memory>
#include <utility>

namespace lockstep {

void RouteCache::store(const Sequence& sequence, int index) {
  if (!sequence.routes) return;
  const BlockId block = sequence.tables[0][index];
  const uint64_t identity = allocator_.identity_of(block);
  if (identity == 0) return;
  if (std::cmp_greater_equal(block, entries_.size())) entries_.resize(block + 1);
  const auto size = static_cast<ptrdiff_t>(block_size_) * sequence.task->routes;
  const auto first = sequence.routes->begin() + index * size;
  entries_[block].identity = identity;
  entries_[block].routes.assign(first, first + size);
}

int RouteCache::known_blocks(std::span<const BlockId> chain) const {
  const auto known = [&](BlockId block) {
    return std::cmp_less(block, entries_.size()) &&
           entries_[block].identity == allocator_.identity_of(block);
  };
  return static_cast<int>(std::ranges::find_if_not(chain, known) - chain.begin());
}

void RouteCache::restore(Sequence& sequence, std::span<const BlockId> chain) const {
  for (int index = 0; index < std::ssize(chain); ++index)
    set_routes(sequence, index * block_size_, entries_[chain[index]].routes);
}

void set_routes(Sequence& sequence, int first, std::span<const uint16_t> routes) {
  if (!sequence.routes) sequence.routes = std::make_shared<std::vector<uint16_t>>();
  std::vector<uint16_t>& all = *sequence.routes;
  const auto start = static_cast<ptrdiff_t>(first) * sequence.task->routes;
  all.resize(std::max(all.size(), start + routes.size()));
  std::ranges::copy(routes, all.begin() + start);
}

}  // namespace lockstep
