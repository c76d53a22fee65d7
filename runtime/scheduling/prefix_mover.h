#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "kvcache/block_allocator.h"
#include "kvcache/cache_groups.h"

namespace lockstep {

struct Prefix {
  std::string_view salt;
  std::span<const TokenId> tokens;
  std::span<const EmbeddingDigest> digests;
  std::string_view lora_name;  ///< For the cache events.
};

/// One of the blocks that a prefix hit needs.
struct PrefixBlock {
  int32_t group = 0;  ///< As in the prefix index, where a state's blocks follow the cache groups.
  int32_t index = 0;  ///< In the group's table. A state's is that of the block that it ends with.
  BlockId block = kNoBlock;
};

/// The first block that a group must have, for a prefix of so many blocks to be hit elsewhere.
int first_needed(const CacheLayout& layout, int group, int blocks);
/// How many blocks long a hit would be with all that host memory has.
int longest_with_host(const CacheLayout& layout, const HostTier& tier, const Prefix& prefix);

/// Finds whole prefixes in the prefix cache, and puts in those that were computed elsewhere. It
/// holds no block between calls, and is not for an encoder-decoder.
class PrefixMover {
 public:
  /// `tier` may be null.
  PrefixMover(const CacheLayout& layout, BlockAllocator& allocator, HostTier* tier)
      : layout_(layout), allocator_(allocator), tier_(tier) {}

  /// Brings back what host memory has of a hit that `longest_with_host` gave, unless too few blocks
  /// are left.
  bool restore(const Prefix& prefix, int blocks);

  /// The blocks of the longest hit, after any restoring. The last has its highest index.
  std::vector<PrefixBlock> locate(const Prefix& prefix);
  /// How many of the pool's blocks a hit of that length takes.
  int size_of(int blocks) const { return static_cast<int>(needed(blocks).size()); }
  /// Makes all of the prefix a hit, and returns the blocks that the caller must now fill. If too
  /// few are left, it changes nothing and returns nothing.
  std::optional<std::vector<PrefixBlock>> insert(const Prefix& prefix);
  /// For those blocks, if they could not be filled.
  void discard(std::span<const PrefixBlock> blocks);

 private:
  /// A place's parent is the latest before it of the first group.
  std::vector<PrefixBlock> needed(int blocks) const;
  std::vector<PrefixBlock> find_in_pool(const Prefix& prefix, int blocks) const;
  /// Retains those that have a block, if there is then room for the others.
  bool hold(std::span<const PrefixBlock> places);
  void release(std::span<const PrefixBlock> places);

  const CacheLayout& layout_;
  BlockAllocator& allocator_;
  HostTier* tier_;
};

}  // namespace lockstep
