#pragma once

#include <vector>

#include "kernels/layer_args.h"
#include "kvcache/block_allocator.h"
#include "runtime/scheduling/sequence.h"

namespace lockstep {

/// How many blocks are enough for a sequence of any length to go on. A window of 0 is none.
int most_live_blocks(int window, int block_size);

/// Keeps the sequences' block tables: prefix hits, growth, sharing, copy on write, and windows.
class BlockTables {
 public:
  BlockTables(int num_blocks, int block_size, int window, bool prefix_caching,
              PrefixIndex::Hash hash)
      : allocator_(num_blocks, block_size, hash),
        block_size_(block_size),
        window_(window),
        prefix_caching_(prefix_caching) {}

  /// Gives an empty table blocks for all its tokens, or a window's worth, and skips those that are
  /// cached. With less we would start prompts that cannot finish. If too few are left, does
  /// nothing, and returns how many more it needs.
  int admit(Sequence& sequence);
  /// Makes the sequence's next position writable; false if that takes a block and none is left. A
  /// copy's source keeps a reference, which the caller releases once the copy has run.
  bool make_writable(Sequence& sequence, std::vector<BlockCopy>& copies);
  /// How many of the next `wanted` positions the sequence can get blocks for.
  int extend(Sequence& sequence, int wanted);
  /// Starts `child` one token short of the end of the parent's prompt, in the same blocks.
  void share_prompt(const Sequence& parent, Sequence& child);

  /// Offers the full blocks among the first `computed` tokens to later requests.
  void remember(Sequence& sequence, int computed);
  void remember_encoding(const Sequence& sequence);
  /// Takes all of the sequence's prefix out of the cache, whoever computed it.
  void forget(const Sequence& sequence);
  /// Releases the blocks that no query from position `computed` on can see.
  void slide_window(Sequence& sequence, int computed);

  void release(Sequence& sequence);
  void release(BlockId block) { allocator_.release(block); }

  /// How many of the task's input tokens `admit` would find cached.
  int cached_tokens(const Task& task) const;
  /// About how many blocks it would free to release the sequence.
  int own_blocks(const Sequence& sequence) const;
  const BlockAllocator& allocator() const { return allocator_; }
  void report_to(std::vector<CacheEvent>* events) { allocator_.report_to(events); }

 private:
  int blocks_behind_window(int position) const;
  std::vector<BlockId> cached_encoding(const Task& task) const;
  int cross_count(const Task& task) const;

  BlockAllocator allocator_;
  int block_size_;
  int window_;
  bool prefix_caching_;
};

}  // namespace lockstep
