#include "kvcache/block_allocator.h"

#include <algorithm>
#include <iterator>

#include "kvcache/host_tier.h"

namespace lockstep {

BlockAllocator::BlockAllocator(int num_blocks, int block_size, PrefixIndex::Hash hash)
    : num_blocks_(num_blocks), block_size_(block_size), index_(block_size, hash) {}

BlockId BlockAllocator::take() {
  auto block = static_cast<BlockId>(blocks_.size());
  if (!free_.empty()) {
    block = free_.back();
    free_.pop_back();
  } else if (block < num_blocks_) {
    blocks_.emplace_back();
  } else {
    block = oldest_;
    uncache(block);
    ++evictions_;
    if (tier_) tier_->evict(block);
    if (watcher_) watcher_(block, BlockChange::evicted);
  }
  if (watcher_) watcher_(block, BlockChange::allocated);
  blocks_[block].references = 1;
  return block;
}

void BlockAllocator::cache(BlockId block) {
  blocks_[block] = {.older = newest_};
  (newest_ == kNoBlock ? oldest_ : blocks_[newest_].newer) = block;
  newest_ = block;
  ++cached_count_;
}

void BlockAllocator::uncache(BlockId block) {
  const Block& place = blocks_[block];
  (place.older == kNoBlock ? oldest_ : blocks_[place.older].newer) = place.newer;
  (place.newer == kNoBlock ? newest_ : blocks_[place.newer].older) = place.older;
  --cached_count_;
}

std::optional<BlockId> BlockAllocator::allocate() {
  if (available_blocks() == 0) return std::nullopt;
  const BlockId block = take();
  forget(block);
  return block;
}

void BlockAllocator::allocate(int count, std::vector<BlockId>& blocks) {
  const int evicted = std::max(0, count - free_blocks());
  std::generate_n(std::back_inserter(blocks), count, [this] { return take(); });
  index_.erase(std::span(blocks).last(evicted));
}

void BlockAllocator::retain(BlockId block) {
  if (blocks_[block].references++ == 0) uncache(block);
  if (watcher_) watcher_(block, BlockChange::reused);
}

void BlockAllocator::touch(BlockId block) {
  if (block == kNoBlock || references(block) > 0) return;
  uncache(block);
  cache(block);
}

void BlockAllocator::demote(BlockId block) {
  if (references(block) > 0 || !index_.contains(block)) return;
  uncache(block);
  blocks_[block] = {.newer = oldest_};
  (oldest_ == kNoBlock ? newest_ : blocks_[oldest_].older) = block;
  oldest_ = block;
  ++cached_count_;
}

void BlockAllocator::release(BlockId block) {
  if (--blocks_[block].references > 0) return;
  if (const BlockId twin = index_.contains(block) ? index_.twin_of(block) : kNoBlock;
      twin != kNoBlock) {
    // One copy is enough, and it counts as used now.
    forget(block);
    touch(twin);
  }
  if (index_.contains(block)) {
    cache(block);
  } else {
    free_.push_back(block);
  }
}

void BlockAllocator::remember(BlockId block, const BlockContent& content) {
  if (is_orphan(content) || index_.contains(block)) return;
  index_.insert(block, content);
  if (tier_) tier_->enter(block, content);
}

void BlockAllocator::forget(BlockId block) {
  if (!index_.contains(block)) return;
  index_.erase(block);
  if (tier_) tier_->leave(block);
}

void BlockAllocator::discard(BlockId block) {
  forget(block);
  if (references(block) > 0) return;
  uncache(block);
  free_.push_back(block);
}

void BlockAllocator::discard_all() {
  for (BlockId block = 0; block < std::ssize(blocks_); ++block) {
    if (index_.contains(block)) discard(block);
  }
  if (tier_) tier_->clear();
}

void BlockAllocator::forget_matches(std::string_view salt, std::span<const TokenId> tokens,
                                    std::span<const EmbeddingDigest> digests) {
  if (tier_ && tokens.size() >= block_size_) {
    tier_->forget(salt, tokens.first(block_size_), digest_of(0, digests));
  }
  // Each further round finds twins.
  for (std::vector<BlockId> match; !(match = longest_match(salt, tokens, digests)).empty();) {
    for (const BlockId block : match) discard(block);
  }
}

std::vector<BlockId> BlockAllocator::longest_match(std::string_view salt,
                                                   std::span<const TokenId> tokens,
                                                   std::span<const EmbeddingDigest> digests) const {
  std::vector<BlockId> match;
  for (BlockId block = kNoBlock; tokens.size() >= block_size_;
       tokens = tokens.subspan(block_size_)) {
    block = index_.find({.parent = block,
                         .salt = salt,
                         .tokens = tokens.first(block_size_),
                         .digest = digest_of(match.size(), digests)});
    if (block == kNoBlock) break;
    match.push_back(block);
  }
  return match;
}

}  // namespace lockstep
