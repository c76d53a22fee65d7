#pragma once

#include <lockstep/cache_events.h>
#include <lockstep/tokenizer.h>

#include <array>
#include <cstdint>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

using BlockId = int32_t;
inline constexpr BlockId kNoBlock = -1;
/// Position p of a sequence is in block `table[p / block_size]`.
using BlockTable = std::vector<BlockId>;

/// Stands for a position whose input is an embedding. No rank holds such a token.
inline constexpr TokenId kEmbedded = std::numeric_limits<TokenId>::max();
/// A 128-bit hash of the embeddings in one block.
using EmbeddingDigest = std::array<uint64_t, 2>;

inline EmbeddingDigest digest_of(size_t block, std::span<const EmbeddingDigest> digests) {
  return block < digests.size() ? digests[block] : EmbeddingDigest{};
}

/// What a full block holds: these tokens, after the prefix that ends with block `parent`.
///
/// Only the first cache group's blocks form chains. Another group's block has as its parent the
/// first group's block for the same tokens, so it is found even if those before it are gone.
struct BlockContent {
  BlockId parent = kNoBlock;  ///< It must be in the index.
  std::string_view salt;      ///< Stands in for the parent of a first block.
  std::span<const TokenId> tokens;
  EmbeddingDigest digest{};
  int group = 0;
  std::string_view lora_name;  ///< Only for events. The salt tells adapters apart.
};

/// Finds blocks by their content. Hashes chain from block to block, but only narrow the search: a
/// hit is confirmed against the tokens, the salt and the parent's identity.
class PrefixIndex {
 public:
  using Hash = uint64_t (*)(const void* data, size_t bytes, uint64_t seed);

  /// Tests pass a weak hash.
  explicit PrefixIndex(int block_size, Hash hash = nullptr);

  BlockId find(const BlockContent& content) const;
  void insert(BlockId block, const BlockContent& content);
  void erase(BlockId block);
  /// Quicker than one by one, since their cache misses overlap.
  void erase(std::span<const BlockId> blocks);
  bool contains(BlockId block) const {
    return block < std::ssize(entries_) && entries_[block].identity != 0;
  }
  /// Names the prefix that ends with a block in the index, and never another. 0 for `kNoBlock`.
  uint64_t identity_of(BlockId block) const;
  /// Another block that holds the same, as when two requests computed it side by side, if any.
  BlockId twin_of(BlockId block) const;

  /// From now on, appends an event when a hash gains its first block or loses its last. Only the
  /// first group's count.
  void report_to(std::vector<CacheEvent>* events) { events_ = events; }

 private:
  struct alignas(64) Entry {
    uint64_t hash = 0;
    /// Names the whole prefix. Unlike a block id it is never reused, and twins share it. It is 0
    /// for a block that is not in the index.
    uint64_t identity = 0;
    uint64_t parent_identity = 0;
    BlockId next_in_bucket = kNoBlock;
    int group = 0;
    // These spare most searches, each of which would miss the cache.
    bool had_twin = false;
    bool had_child = false;  ///< Or its twin may have.
    EmbeddingDigest digest{};
    std::unique_ptr<std::string> salt;  ///< Null if empty.
  };

  std::span<const TokenId> tokens_of(BlockId block) const {
    return std::span(tokens_).subspan(block * block_size_, block_size_);
  }
  uint64_t hash_of(const BlockContent& content) const;
  template <typename Test>
  BlockId find_if(uint64_t hash, Test test) const;
  BlockId find(uint64_t hash, const BlockContent& content) const;
  bool has_hash(uint64_t hash) const;
  size_t bucket_of(uint64_t hash) const { return hash & (buckets_.size() - 1); }
  void link(BlockId block);
  void make_room_for(BlockId block);

  size_t block_size_;
  Hash hash_;
  std::vector<CacheEvent>* events_ = nullptr;
  uint64_t last_identity_ = 0;
  // Chained through the entries, since a node-based map's allocations and cache misses would be
  // most of the scheduler's time.
  std::vector<Entry> entries_;   ///< By block.
  std::vector<TokenId> tokens_;  ///< By block.
  std::vector<BlockId> buckets_{kNoBlock};
};

}  // namespace lockstep
