#pragma once

#include <lockstep/cache_events.h>
#include <lockstep/tokenizer.h>

#include <array>
#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace lockstep {

using BlockId = int32_t;
inline constexpr BlockId kNoBlock = -1;

/// Stands for a position whose input is an embedding. No rank holds such a token.
inline constexpr TokenId kEmbedded = std::numeric_limits<TokenId>::max();
/// A 128-bit hash of the embeddings in one block.
using EmbeddingDigest = std::array<uint64_t, 2>;

inline EmbeddingDigest digest_of(size_t block, std::span<const EmbeddingDigest> digests) {
  return block < digests.size() ? digests[block] : EmbeddingDigest{};
}

/// What a full block holds: these tokens, after the prefix that ends with block `parent`.
struct BlockContent {
  BlockId parent = kNoBlock;  ///< It must be in the index.
  std::string_view salt;      ///< Stands in for the parent of a first block.
  std::span<const TokenId> tokens;
  EmbeddingDigest digest{};
};

/// Finds blocks by their content. Hashes chain from block to block, but only narrow the search: a
/// hit is confirmed against the tokens, the salt and the parent's identity.
class PrefixIndex {
 public:
  using Hash = uint64_t (*)(const void* data, size_t bytes, uint64_t seed);

  /// Tests pass a weak hash.
  explicit PrefixIndex(Hash hash = nullptr);

  BlockId find(const BlockContent& content) const;
  void insert(BlockId block, const BlockContent& content);
  void erase(BlockId block);
  bool contains(BlockId block) const { return entries_.contains(block); }
  /// Whether another block holds the same prefix, as when two requests computed it side by side.
  bool has_twin(BlockId block) const;

  /// From now on, appends an event when a hash gains its first block or loses its last.
  void report_to(std::vector<CacheEvent>* events) { events_ = events; }

 private:
  struct Entry {
    uint64_t hash = 0;
    /// Names the whole prefix. Unlike a block id it is never reused, and twins share it.
    uint64_t identity = 0;
    uint64_t parent_identity = 0;
    std::string salt;
    std::vector<TokenId> tokens;
    EmbeddingDigest digest{};
  };

  uint64_t hash_of(const BlockContent& content) const;
  uint64_t identity_of(BlockId block) const;

  Hash hash_;
  std::vector<CacheEvent>* events_ = nullptr;
  uint64_t last_identity_ = 0;
  std::unordered_map<BlockId, Entry> entries_;
  std::unordered_multimap<uint64_t, BlockId> by_hash_;
};

}  // namespace lockstep
