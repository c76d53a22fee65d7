#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "kvcache/cache_groups.h"
#include "kvcache/prefix_index.h"

namespace lockstep {

/// Rank 0's record of the evicted blocks in the ranks' host memory. It only lists the copies that
/// the ranks are to make. A block is in the pool or here, and the oldest here makes room.
///
/// The prefix index knows a block only while its parent is in the pool. So this keeps a tree of its
/// own, of all that is in either place and of what leads there.
class HostTier {
 public:
  struct Node {
    Node* parent = nullptr;
    std::string salt;  ///< Of a first block.
    std::vector<TokenId> tokens;
    EmbeddingDigest digest{};
    int group = 0;
    uint64_t hash = 0;

    std::vector<BlockId> blocks;  ///< Those of the pool that hold it.
    int slot = -1;
    std::optional<std::list<Node*>::iterator> place;  ///< While its slot may be taken from it.
    int children = 0;
    bool forgotten = false;  ///< It is found no more, and so neither is what follows it.
  };

  explicit HostTier(int slots) : slots_(slots) {}

  /// The allocator tells of each block that enters the prefix index, and of how it leaves.
  void enter(BlockId block, const BlockContent& content);
  void evict(BlockId block);
  void leave(BlockId block);

  /// What follows `parent`, if it is in the pool or here. `content.parent` is not read.
  Node* find(const Node* parent, const BlockContent& content) const;
  /// Keeps a node's slot for a `load`, which must follow.
  void reserve(Node& node);
  /// Lists the copy into `block`, which the caller then remembers.
  void load(const Node& node, BlockId block);

  /// Forgets all that starts with these tokens, which are one block's.
  void forget(std::string_view salt, std::span<const TokenId> tokens, EmbeddingDigest digest);
  /// Forgets every block, once the index has. A running sequence may still need a listed copy.
  void clear();

  /// The copies since the last call. They must be made before anything else touches the pool.
  std::vector<BlockMove> take_moves() { return std::exchange(moves_, {}); }
  double usage() const { return 1.0 * (touched_ - std::ssize(free_)) / slots_; }
  uint64_t stored() const { return stored_; }
  uint64_t loaded() const { return loaded_; }

 private:
  Node* lookup(const Node* parent, const BlockContent& content) const;
  /// Negative if every slot is reserved.
  int take_slot();
  void free_slot(Node& node);
  void prune(Node* node);

  int slots_;
  int touched_ = 0;  ///< How many slots were ever used.
  std::vector<int> free_;
  std::unordered_multimap<uint64_t, std::unique_ptr<Node>> nodes_;
  std::vector<Node*> by_block_;
  std::list<Node*> by_age_;
  std::vector<BlockMove> moves_;
  uint64_t stored_ = 0;
  uint64_t loaded_ = 0;
};

}  // namespace lockstep
