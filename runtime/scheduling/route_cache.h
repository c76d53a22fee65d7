#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kvcache/block_allocator.h"
#include "runtime/scheduling/sequence.h"

namespace lockstep {

/// The routed experts of the tokens in the prefix cache, for the requests that will skip those.
/// It does nothing for a task without `routes`.
class RouteCache {
 public:
  RouteCache(const BlockAllocator& allocator, int block_size)
      : allocator_(allocator), block_size_(block_size) {}

  /// Keeps the routes of the sequence's `index`th block, which has just been remembered.
  void store(const Sequence& sequence, int index);
  /// How many of a chain's leading blocks have theirs. One that came from elsewhere has none.
  int known_blocks(std::span<const BlockId> chain) const;
  /// Gives the sequence the routes of these blocks, which are its first.
  void restore(Sequence& sequence, std::span<const BlockId> chain) const;

 private:
  struct Entry {
    uint64_t identity = 0;  ///< Of what the block held then.
    std::vector<uint16_t> routes;
  };

  const BlockAllocator& allocator_;
  int block_size_;
  std::vector<Entry> entries_;  ///< By block.
};

/// Sets the routes of the sequence's positions from `first` on. Those of a draft that is rejected
/// stay until its position is computed again.
void set_routes(Sequence& sequence, int first, std::span<const uint16_t> routes);

}  // namespace lockstep
