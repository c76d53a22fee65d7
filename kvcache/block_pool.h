#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "kernels/backend.h"
#include "kernels/state_kernels.h"
#include "kvcache/cache_groups.h"

namespace lockstep {

/// One rank's keys and values, as [slabs, blocks]. Each group lays its caches over the same slabs,
/// so what a block holds depends on the group that has it. The recurrent layers' states run
/// end to end through the blocks of their table.
class BlockPool {
 public:
  /// It starts with no blocks, and no memory.
  BlockPool(Backend& backend, const CacheLayout& layout, std::span<const CacheNeed> needs,
            DType type);

  /// What one block of one group takes.
  size_t block_bytes() const { return slab_bytes_ * slabs_; }
  size_t bytes() const { return block_bytes() * num_blocks_; }
  /// How many blocks a sequence's recurrent state fills on this rank.
  int state_blocks() const;
  /// Drops what it holds.
  void resize(int num_blocks);

  /// With `keys_only`, a block is plain [heads, slots, head_dim], and the values are the keys.
  CacheView view(int cache) const;
  StateView state(int cache) const;
  int group_of(int cache) const { return caches_[cache].group; }
  /// Queues copies of whole blocks. `copies` is in device memory.
  void copy(const BlockCopy* copies, int count) const;

  /// These queue a copy between a block and its image: `block_bytes` of device memory, which hold
  /// the block's slabs end to end.
  void read(int block, std::byte* image) const;
  void write(const std::byte* image, int block) const;
  /// Where a cache begins in an image. A state's place is in its table's images, end to end.
  size_t offset_of(int cache) const {
    return slab_bytes_ * caches_[cache].place.slab + caches_[cache].place.offset;
  }

 private:
  struct Cache {
    CacheShape shape;
    bool keys_only = false;
    int group = 0;
    SlabPacker::Place place;  ///< Of a state: its offset in a sequence's.

    size_t bytes() const { return Backend::block_bytes(shape) / (keys_only ? 2 : 1); }
  };

  Backend& backend_;
  std::vector<Cache> caches_;
  size_t slab_bytes_ = 0;
  size_t state_bytes_ = 0;
  int slabs_ = 0;
  int num_blocks_ = 0;
  Buffer memory_;
};

}  // namespace lockstep
