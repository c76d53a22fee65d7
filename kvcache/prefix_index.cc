#include "kvcache/prefix_index.h"

#include <xxhash.h>

#include <algorithm>
#include <bit>
#include <utility>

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
  return hash(content.tokens.data(), content.tokens.size_bytes(),
              before ^ content.digest[0] ^ content.group);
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

PrefixIndex::PrefixIndex(int block_size, Hash hash)
    : block_size_(block_size), hash_(hash ? hash : strong_hash) {}

uint64_t PrefixIndex::hash_of(const BlockContent& content) const {
  const uint64_t before =
      content.parent == kNoBlock ? hash_salt(hash_, content.salt) : entries_[content.parent].hash;
  return hash_block(hash_, before, content);
}

uint64_t PrefixIndex::identity_of(BlockId block) const {
  if (block == kNoBlock) return 0;
  if (!contains(block)) fail("block {} is not in the prefix index", block);
  return entries_[block].identity;
}

/// The first block with this hash that passes the test.
template <typename Test>
BlockId PrefixIndex::find_if(uint64_t hash, Test test) const {
  BlockId block = buckets_[bucket_of(hash)];
  while (block != kNoBlock && !(entries_[block].hash == hash && test(block))) {
    block = entries_[block].next_in_bucket;
  }
  return block;
}

bool PrefixIndex::has_hash(uint64_t hash) const {
  return find_if(hash, [this](BlockId block) { return entries_[block].group == 0; }) != kNoBlock;
}

BlockId PrefixIndex::find(uint64_t hash, const BlockContent& content) const {
  const uint64_t parent = identity_of(content.parent);
  return find_if(hash, [&](BlockId block) {
    const Entry& entry = entries_[block];
    const std::string_view salt = entry.salt ? *entry.salt : std::string_view();
    return entry.parent_identity == parent && entry.group == content.group &&
           salt == own_salt(content) && entry.digest == content.digest &&
           std::ranges::equal(tokens_of(block), content.tokens);
  });
}

BlockId PrefixIndex::find(const BlockContent& content) const {
  return find(hash_of(content), content);
}

void PrefixIndex::link(BlockId block) {
  Entry& entry = entries_[block];
  entry.next_in_bucket = std::exchange(buckets_[bucket_of(entry.hash)], block);
}

void PrefixIndex::make_room_for(BlockId block) {
  if (block < std::ssize(entries_)) return;
  entries_.resize(block + 1);
  tokens_.resize(entries_.size() * block_size_);
  if (buckets_.size() >= 2 * entries_.size()) return;
  buckets_.assign(std::bit_ceil(2 * entries_.size()), kNoBlock);
  for (BlockId each = 0; each < block; ++each) {
    if (contains(each)) link(each);
  }
}

void PrefixIndex::insert(BlockId block, const BlockContent& content) {
  make_room_for(block);
  Entry& entry = entries_[block];
  entry.parent_identity = identity_of(content.parent);
  entry.hash = hash_of(content);
  const bool only_child =
      content.parent != kNoBlock && !std::exchange(entries_[content.parent].had_child, true);
  const BlockId twin = only_child ? kNoBlock : find(entry.hash, content);
  entry.identity = twin == kNoBlock ? ++last_identity_ : identity_of(twin);
  entry.had_twin = entry.had_child = twin != kNoBlock;
  if (twin != kNoBlock) entries_[twin].had_twin = entries_[twin].had_child = true;
  entry.digest = content.digest;
  entry.group = content.group;
  std::ranges::copy(content.tokens.first(block_size_), &tokens_[block * block_size_]);
  if (!own_salt(content).empty()) entry.salt = std::make_unique<std::string>(content.salt);
  if (events_ && entry.group == 0 && !has_hash(entry.hash)) {
    events_->push_back(
        {.hash = entry.hash,
         .parent_hash = content.parent == kNoBlock ? 0 : entries_[content.parent].hash,
         .tokens = {content.tokens.begin(), content.tokens.end()},
         .lora_name = std::string(content.lora_name)});
    std::ranges::replace(events_->back().tokens, kEmbedded, -1);
  }
  link(block);
}

void PrefixIndex::erase(BlockId block) {
  Entry& entry = entries_[block];
  BlockId* place = &buckets_[bucket_of(entry.hash)];
  while (*place != block) place = &entries_[*place].next_in_bucket;
  *place = entry.next_in_bucket;
  entry.identity = 0;
  entry.salt.reset();  // An encoder's whole input may be in it.
  if (events_ && entry.group == 0 && !has_hash(entry.hash)) {
    events_->push_back({.kind = CacheEvent::Kind::evicted, .hash = entry.hash});
  }
}

void PrefixIndex::erase(std::span<const BlockId> blocks) {
  const auto head = [&](BlockId block) { return &buckets_[bucket_of(entries_[block].hash)]; };
  for (const BlockId block : blocks) __builtin_prefetch(head(block));
  for (const BlockId block : blocks) __builtin_prefetch(&entries_[*head(block)]);
  for (const BlockId block : blocks) erase(block);
}

BlockId PrefixIndex::twin_of(BlockId block) const {
  const Entry& entry = entries_[block];
  if (!entry.had_twin) return kNoBlock;
  return find_if(entry.hash, [&](BlockId other) {
    return other != block && entries_[other].identity == entry.identity;
  });
}

}  // namespace lockstep
