#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "kvcache/prefix_index.h"

namespace lockstep {

class HostTier;

enum class BlockChange { allocated, reused, evicted };
using BlockWatcher = std::function<void(BlockId, BlockChange)>;

/// Hands out block numbers on rank 0. Number b means slot b of every rank's own pool.
///
/// A block is used (it has references), cached (it has none, but holds a known prefix) or free.
class BlockAllocator {
 public:
  BlockAllocator(int num_blocks, int block_size, PrefixIndex::Hash hash = nullptr);

  /// A block with one reference, or nothing if all are used. Blocks that were used before go first,
  /// so memory is touched only as needed; cached ones go last, least recently used first.
  std::optional<BlockId> allocate();
  /// Appends `count` such blocks. So many must be available.
  void allocate(int count, std::vector<BlockId>& blocks);
  void retain(BlockId block);
  void release(BlockId block);
  /// Makes a cached block the last to be evicted. Any other block, or none, is left alone.
  void touch(BlockId block);
  /// The same, but the first.
  void demote(BlockId block);
  int references(BlockId block) const { return blocks_[block].references; }

  /// Records what a used, full block holds, so that it stays cached once released. Does nothing if
  /// its parent has been forgotten.
  void remember(BlockId block, const BlockContent& content);
  /// For a used block that is about to change.
  void forget(BlockId block);
  /// Forgets a block that is remembered, used or cached.
  void discard(BlockId block);
  /// The same for all of them.
  void discard_all();
  /// Forgets every block, used or cached, that `longest_match` could give for these tokens.
  void forget_matches(std::string_view salt, std::span<const TokenId> tokens,
                      std::span<const EmbeddingDigest> digests = {});
  /// The blocks that hold the longest known prefix of `tokens`. They are not yet retained.
  /// `digests` has one for each of the leading blocks that hold embeddings.
  std::vector<BlockId> longest_match(std::string_view salt, std::span<const TokenId> tokens,
                                     std::span<const EmbeddingDigest> digests = {}) const;
  /// The block that holds this, if any. It is not yet retained.
  BlockId find(const BlockContent& content) const {
    return is_orphan(content) ? kNoBlock : index_.find(content);
  }
  /// See `PrefixIndex::identity_of`. It is 0 for a block that is not remembered.
  uint64_t identity_of(BlockId block) const {
    return block != kNoBlock && index_.contains(block) ? index_.identity_of(block) : 0;
  }
  void report_to(std::vector<CacheEvent>* events) { index_.report_to(events); }
  void watch(BlockWatcher watcher) { watcher_ = std::move(watcher); }
  /// From now on, evicted blocks go there. Nothing may have been remembered yet.
  void offload_to(HostTier* tier) { tier_ = tier; }

  int num_blocks() const { return num_blocks_; }
  int used_blocks() const { return num_blocks_ - free_blocks() - cached_blocks(); }
  int cached_blocks() const { return cached_count_; }
  int free_blocks() const { return num_blocks_ - static_cast<int>(blocks_.size() - free_.size()); }
  int available_blocks() const { return free_blocks() + cached_blocks(); }
  uint64_t evictions() const { return evictions_; }

 private:
  struct Block {
    int references = 0;
    // Its neighbours, while it is cached.
    BlockId older = kNoBlock;
    BlockId newer = kNoBlock;
  };

  bool is_orphan(const BlockContent& content) const {
    return content.parent != kNoBlock && !index_.contains(content.parent);
  }
  /// An evicted block is still in the index.
  BlockId take();
  void cache(BlockId block);
  void uncache(BlockId block);

  int num_blocks_;
  size_t block_size_;
  std::vector<Block> blocks_;  ///< Those ever handed out.
  std::vector<BlockId> free_;
  BlockId oldest_ = kNoBlock;
  BlockId newest_ = kNoBlock;
  int cached_count_ = 0;
  PrefixIndex index_;
  uint64_t evictions_ = 0;
  BlockWatcher watcher_;
  HostTier* tier_ = nullptr;
};

}  // namespace lockstep
