#include "kvcache/block_allocator.h"

namespace lockstep {

BlockAllocator::BlockAllocator(int num_blocks, int block_size, PrefixIndex::Hash hash)
    : num_blocks_(num_blocks), block_size_(block_size), index_(hash) {}

std::optional<BlockId> BlockAllocator::allocate() {
  auto block = static_cast<BlockId>(blocks_.size());
  if (!free_.empty()) {
    block = free_.back();
    free_.pop_back();
  } else if (block < num_blocks_) {
    blocks_.emplace_back();
  } else if (!cached_.empty()) {
    block = cached_.front();
    cached_.pop_front();
    index_.erase(block);
    ++evictions_;
  } else {
    return std::nullopt;
  }
  blocks_[block].references = 1;
  return block;
}

void BlockAllocator::retain(BlockId block) {
  if (blocks_[block].references++ == 0) cached_.erase(blocks_[block].place_in_cache);
}

void BlockAllocator::release(BlockId block) {
  if (--blocks_[block].references > 0) return;
  if (index_.contains(block) && index_.has_twin(block)) index_.erase(block);
  if (index_.contains(block)) {
    blocks_[block].place_in_cache = cached_.insert(cached_.end(), block);
  } else {
    free_.push_back(block);
  }
}

void BlockAllocator::remember(BlockId block, const BlockContent& content) {
  const bool orphan = content.parent != kNoBlock && !index_.contains(content.parent);
  if (!orphan && !index_.contains(block)) index_.insert(block, content);
}

void BlockAllocator::forget(BlockId block) {
  if (index_.contains(block)) index_.erase(block);
}

void BlockAllocator::forget_matches(std::string_view salt, std::span<const TokenId> tokens,
                                    std::span<const EmbeddingDigest> digests) {
  // Each further round finds twins.
  for (std::vector<BlockId> match; !(match = longest_match(salt, tokens, digests)).empty();) {
    for (const BlockId block : match) {
      index_.erase(block);
      if (references(block) > 0) continue;
      cached_.erase(blocks_[block].place_in_cache);
      free_.push_back(block);
    }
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
