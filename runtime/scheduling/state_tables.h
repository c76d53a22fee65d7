#pragma once

#include <span>
#include <utility>

#include "kvcache/block_allocator.h"
#include "kvcache/cache_groups.h"
#include "runtime/scheduling/sequence.h"

namespace lockstep {

/// Keeps each sequence's recurrent state, and the snapshots that a prefix hit needs.
///
/// No state is ever copied: a chunk may read one table and write another, and the one that it read
/// is then a snapshot. Each of its blocks hangs in the prefix index from the block of the first
/// cache group that it ends with, and is evicted like any other.
class StateTables {
 public:
  StateTables(const CacheLayout& layout, BlockAllocator& allocator, bool prefix_caching)
      : size_(layout.state_blocks),
        first_group_(static_cast<int>(layout.groups.size())),
        block_size_(layout.block_size),
        allocator_(allocator),
        prefix_caching_(prefix_caching) {}

  /// The snapshot after `block`, which holds `tokens`. Empty unless it is whole.
  BlockTable find(BlockId block, std::span<const TokenId> tokens) const;
  /// Starts a sequence from a state that others may hold, or else from a fresh one. `known` of its
  /// positions have been computed before, whether or not a snapshot is left of them.
  void start(Sequence& sequence, const BlockTable& shared, int known);
  /// Whether a prompt that is `known` so far beyond its hit is worth a snapshot where it parts.
  bool branches(int hit, int known) const;
  /// Keeps `snapshot` while the sequence runs, or with none takes the room for one at its branch.
  void pin(Sequence& sequence, const BlockTable& snapshot);
  void unpin(Sequence& sequence) { release(std::exchange(sequence.state.pinned, {})); }
  /// How many blocks `make_writable` takes.
  int lacking(const Sequence& sequence) const;
  /// Gives it a state of its own. Unless it `spares` the shared one, it takes that if nobody else
  /// holds it.
  void make_writable(Sequence& sequence, bool spares = false);
  /// How many of the next `wanted` positions come before a state that is worth keeping.
  int until_stop(const Sequence& sequence, int wanted) const;
  /// How many of `wanted` drafts may follow so many tokens, if no answer's snapshot is to be
  /// skipped.
  int before_answer_stop(int length, int wanted) const;
  /// Returns the table that its next chunk reads, unless that is its own. The caller releases it.
  BlockTable take_source(Sequence& sequence);
  /// Offers such a table, of the state at `position`, to later requests.
  void remember(Sequence& sequence, const BlockTable& source, int position);

  /// If the sequence used or left a snapshot at `position`, that is now the last to be evicted.
  /// One that saves only a few tokens is the first.
  void touch(const Sequence& sequence, int position);

  void release(const BlockTable& table);
  /// Releases what `take_source` gave at `position`.
  void release_source(const BlockTable& source, int position);
  void release(Sequence& sequence);

 private:
  bool is_wasteful(int position) const;
  /// The last block boundary that a prompt like this one can hit.
  int prompt_stop(const Sequence& sequence) const;
  /// Where other choices will start, or 0.
  static int fork_stop(const Sequence& sequence);
  bool is_answer_stop(const Sequence& sequence, int position) const;
  bool keeps_snapshot(const Sequence& sequence, int position) const;
  /// What a snapshot at `position` hangs from, if the sequence still has that.
  BlockId anchor(const Sequence& sequence, int position) const;
  std::span<const TokenId> tokens_before(const Sequence& sequence, int position) const;
  BlockTable snapshot_at(const Sequence& sequence, int position) const;
  void move_on(Sequence& sequence);

  int size_;
  int first_group_;  ///< In the index, a snapshot's block i is of this group plus i.
  int block_size_;
  BlockAllocator& allocator_;
  bool prefix_caching_;
};

}  // namespace lockstep
