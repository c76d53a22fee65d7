#pragma once

#include <memory>
#include <vector>

#include "kernels/layer_args.h"
#include "kvcache/block_allocator.h"
#include "kvcache/cache_groups.h"
#include "runtime/scheduling/route_cache.h"
#include "runtime/scheduling/sequence.h"
#include "runtime/scheduling/state_tables.h"

namespace lockstep {

class PrefixMover;

/// Keeps each sequence's block table in every cache group: prefix hits, growth, sharing, copy on
/// write, and windows. A call changes the tables of all decoder groups, or of none.
class BlockTables {
 public:
  /// The pool has `num_blocks` for each decoder group, and one recurrent state.
  BlockTables(const CacheLayout& layout, int num_blocks, bool prefix_caching,
              PrefixIndex::Hash hash)
      : layout_(layout),
        groups_(layout.decoder_groups()),
        block_size_(layout.block_size),
        allocator_(layout.pool_blocks(num_blocks), block_size_, hash),
        states_(layout, allocator_, prefix_caching),
        prefix_caching_(prefix_caching) {}
  BlockTables(const BlockTables&) = delete;
  BlockTables& operator=(const BlockTables&) = delete;

  /// Gives empty tables blocks for all the sequence's tokens, or a window's worth, and skips those
  /// that are cached. With less we would start prompts that cannot finish. If too few are left,
  /// does nothing, and returns how many more it needs.
  int admit(Sequence& sequence);
  /// Makes the sequence's next position writable; false if that takes more blocks than are left. A
  /// copy's source keeps a reference, which the caller releases once the copy has run.
  bool make_writable(Sequence& sequence, std::vector<BlockCopy>& copies);
  /// Whether one of these fills a block that holds the sequence's next position.
  bool is_copied(const Sequence& sequence, std::span<const BlockCopy> copies) const;
  /// How many of the next `wanted` positions the sequence can get blocks for, in one chunk.
  int extend(Sequence& sequence, int wanted);
  /// How many of its next positions it has blocks for.
  int room_ahead(const Sequence& sequence) const;
  /// Releases the blocks after its last token, which only drafts had a use for.
  void shrink(Sequence& sequence);
  /// Starts `child` one token short of the end of the parent's prompt, in the same blocks. A
  /// recurrent model needs the `state` there, and without it the child is not admitted.
  void share_prompt(const Sequence& parent, const BlockTable& state, Sequence& child);

  /// Offers the full blocks among the first `computed` tokens to later requests.
  void remember(Sequence& sequence, int computed);
  void remember_encoding(const Sequence& sequence);
  /// Takes all of the sequence's prefix out of the cache, whoever computed it.
  void forget(const Sequence& sequence);
  void forget_all() { allocator_.discard_all(); }
  /// Releases the blocks that no query from position `computed` on can see.
  void slide_window(Sequence& sequence, int computed);

  void release(Sequence& sequence);
  void release(BlockId block) { allocator_.release(block); }

  /// How many of the task's input tokens `admit` would find cached.
  int cached_tokens(const Task& task) const;
  /// About how many blocks it would free to release the sequence.
  int own_blocks(const Sequence& sequence) const;
  StateTables& states() { return states_; }
  const BlockAllocator& allocator() const { return allocator_; }
  void report_to(std::vector<CacheEvent>* events) { allocator_.report_to(events); }
  void watch(const BlockWatcher& watcher) { allocator_.watch(watcher); }

  /// Before any sequence is admitted: lets so many evicted blocks wait in host memory.
  void offload(int host_blocks);
  /// Null unless it offloads.
  HostTier* host_tier() const { return tier_.get(); }
  PrefixMover mover();
  bool caches_prefixes() const { return prefix_caching_; }

 private:
  struct Hit {
    std::vector<BlockTable> tables;  ///< The decoder groups'.
    BlockTable state;
    int known_blocks = 0;  ///< How far the first group alone would have gone.
    bool shared = false;   ///< Whether another sequence holds all of those.
  };

  /// The longest prefix of `tokens` that every group can serve.
  Hit longest_hit(std::string_view salt, std::span<const TokenId> tokens,
                  std::span<const EmbeddingDigest> digests) const;
  int admit(Sequence& sequence, bool may_restore);
  BlockTable cached_encoding(const Task& task) const;
  int cross_count(const Task& task) const;
  /// Cuts a table to `size`, without the blocks that a sequence at `position` is done with.
  void trim(BlockTable& table, int group, int size, int position) const;

  CacheLayout layout_;
  int groups_;  ///< The decoder's.
  int block_size_;
  BlockAllocator allocator_;
  StateTables states_;
  bool prefix_caching_;
  std::shared_ptr<HostTier> tier_;
  RouteCache routes_{allocator_, block_size_};
};

}  // namespace lockstep
