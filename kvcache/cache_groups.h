#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/state_kernels.h"

namespace lockstep {

/// Caches that keep the same positions, and so share a sequence's block table.
struct CacheGroup {
  bool cross = false;  ///< They keep the encoder's positions, and not the sequence's own.
  int window = 0;      ///< How many positions a query sees, its own included; 0 for all.

  int first_seen(int position) const { return window > 0 ? std::max(0, position + 1 - window) : 0; }
};

/// What one attention, or one recurrent layer, keeps on one rank.
struct CacheNeed {
  CacheGroup positions;
  int kv_heads = 0;
  int head_dim = 0;
  bool keys_only = false;  ///< Its values are a part of its keys, or it has none.
  int64_t state_size = 0;  ///< In floats. Above 0 it keeps only this, whatever the length.
  int first_head = 0;      ///< The global index of its first KV head.
  StateHeads state_heads;
};

/// How a model's caches share one pool. A block of the pool has the same size in every group, so
/// any group can take any block. The `num_blocks` that users see counts one in each decoder group:
/// room for `block_size` positions in every layer. The pool has one recurrent state beyond those.
struct CacheLayout {
  int block_size = 0;
  /// The widest window first. An encoder-decoder's cross-attention has one more group, the last.
  std::vector<CacheGroup> groups{CacheGroup()};
  std::vector<int> group_of;  ///< For each of the model's caches.
  /// The recurrent layers are a group apart, whose table always has so many blocks.
  int state_blocks = 0;

  int decoder_groups() const { return static_cast<int>(groups.size()) - groups.back().cross; }
  int pool_blocks(int num_blocks) const { return num_blocks * decoder_groups() + state_blocks; }
  /// How many of a table's first blocks a sequence is done with, once it has reached `position`.
  int blocks_behind(int group, int position) const;
  /// The fewest blocks of a decoder group with which a sequence can reach so many positions.
  int blocks_in(int group, int positions) const;
  /// The same for all groups but the state, with an encoder input of `encoded` tokens.
  int64_t blocks_for(int positions, int encoded = 0) const;
  /// The most positions that so many blocks are enough for. It may be beyond any context.
  int longest(int64_t blocks, int encoded = 0) const;
};

/// A copy of a block between a rank's pool and a slot of its host memory.
struct BlockMove {
  enum class To : int32_t { host, device };

  int32_t block = 0;
  int32_t slot = 0;
  To to = To::host;
};

/// Puts each cache in the first slab that has room. The pool is an array of blocks for each slab.
class SlabPacker {
 public:
  struct Place {
    int slab = 0;
    size_t offset = 0;
  };

  explicit SlabPacker(size_t slab_size) : slab_size_(slab_size) {}
  Place add(size_t size);
  int slabs() const { return static_cast<int>(filled_.size()); }

 private:
  size_t slab_size_;
  std::vector<size_t> filled_{0};
};

/// Caches whose windows are at least `horizon` count as alike, so 0 gives one decoder group.
/// It leaves `state_blocks` to `BlockPool`, since that differs by rank.
CacheLayout group_caches(std::span<const CacheNeed> needs, int block_size, int horizon);

}  // namespace lockstep
