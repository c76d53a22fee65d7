#include "kvcache/prefix_index.h"

#include <xxhash.h>

#include <algorithm>

#include "core/fail.h"

namespace lockstep {
namespace {

uint64_t strong_hash(const void* data, size_t bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(data, bytes, seed);
}

std::string_view own_salt(const BlockContent& content) {
  return content.parent == kNoBlock ? content.salt : std::string_view();
}

uint64_t hash_salt(PrefixIndex::Hash hash, std::string_view salt) {
  return hash(salt.data(), salt.size(), 0);
}

uint64_t hash_block(PrefixIndex::Hash hash, uint64_t before, const BlockContent& content) {
  return hash(content.tokens.data(), content.tokens.size_bytes(), before ^ content.digest[0]);
}

}  // namespace

std::vector<uint64_t> prefix_hashes(std::span<const TokenId> prompt, int block_size,
                                    std::string_view cache_salt) {
  if (block_size <= 0) reject("block_size is {}; give the engine's, from its info", block_size);
  std::vector<uint64_t> hashes;
  uint64_t hash = hash_salt(strong_hash, cache_salt);
  for (; std::ssize(prompt) >= block_size; prompt = prompt.subspan(block_size)) {
    hash = hash_block(strong_hash, hash, {.tokens = prompt.first(block_size)});
    hashes.push_back(hash);
  }
  return hashes;
}

PrefixIndex::PrefixIndex(Hash hash) : hash_(hash ? hash : strong_hash) {}

uint64_t PrefixIndex::hash_of(const BlockContent& content) const {
  const uint64_t before = content.parent == kNoBlock ? hash_salt(hash_, content.salt)
                                                     : entries_.at(content.parent).hash;
  return hash_block(hash_, before, content);
}

uint64_t PrefixIndex::identity_of(BlockId block) const {
  return block == kNoBlock ? 0 : entries_.at(block).identity;
}

BlockId PrefixIndex::find(const BlockContent& content) const {
  const uint64_t parent = identity_of(content.parent);
  for (auto [it, end] = by_hash_.equal_range(hash_of(content)); it != end; ++it) {
    const Entry& entry = entries_.at(it->second);
    if (entry.parent_identity == parent && entry.salt == own_salt(content) &&
        entry.digest == content.digest && std::ranges::equal(entry.tokens, content.tokens)) {
      return it->second;
    }
  }
  return kNoBlock;
}

void PrefixIndex::insert(BlockId block, const BlockContent& content) {
  const BlockId twin = find(content);
  Entry entry{.hash = hash_of(content),
              .identity = twin == kNoBlock ? ++last_identity_ : identity_of(twin),
              .parent_identity = identity_of(content.parent),
              .salt = std::string(own_salt(content)),
              .tokens = {content.tokens.begin(), content.tokens.end()},
              .digest = content.digest};
  if (events_ && !by_hash_.contains(entry.hash)) {
    events_->push_back(
        {.hash = entry.hash,
         .parent_hash = content.parent == kNoBlock ? 0 : entries_.at(content.parent).hash,
         .tokens = entry.tokens});
    std::ranges::replace(events_->back().tokens, kEmbedded, -1);
  }
  by_hash_.emplace(entry.hash, block);
  entries_.emplace(block, std::move(entry));
}

void PrefixIndex::erase(BlockId block) {
  const uint64_t hash = entries_.at(block).hash;
  const auto [first, end] = by_hash_.equal_range(hash);
  by_hash_.erase(std::find_if(first, end, [&](const auto& item) { return item.second == block; }));
  entries_.erase(block);
  if (events_ && !by_hash_.contains(hash)) {
    events_->push_back({.kind = CacheEvent::Kind::evicted, .hash = hash});
  }
}

bool PrefixIndex::has_twin(BlockId block) const {
  const Entry& entry = entries_.at(block);
  const auto [first, end] = by_hash_.equal_range(entry.hash);
  return std::any_of(first, end, [&](const auto& item) {
    return item.second != block && identity_of(item.second) == entry.identity;
  });
}

}  // namespace lockstep
