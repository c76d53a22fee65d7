#include "kvcache/block_pool.h"

#include <algorithm>

#include "core/dtype.h"

namespace lockstep {

BlockPool::BlockPool(Backend& backend, const CacheLayout& layout, std::span<const CacheNeed> needs,
                     DType type)
    : backend_(backend) {
  for (const CacheNeed& need : needs) {
    const CacheShape shape{type, layout.block_size, need.kv_heads, need.head_dim};
    caches_.push_back(
        {.shape = shape, .keys_only = need.keys_only, .group = layout.group_of[caches_.size()]});
    slab_bytes_ = std::max(slab_bytes_, caches_.back().bytes());
  }
  std::vector packers(layout.groups.size(), SlabPacker(slab_bytes_));
  for (Cache& cache : caches_) {
    cache.place = packers[cache.group].add(cache.bytes());
    slabs_ = std::max(slabs_, cache.place.slab + 1);
  }
}

void BlockPool::resize(int num_blocks) {
  memory_.reset();
  num_blocks_ = num_blocks;
  if (num_blocks > 0) memory_ = backend_.allocate(bytes(), Memory::cache);
}

CacheView BlockPool::view(int cache) const {
  const auto& [shape, keys_only, group, place] = caches_[cache];
  std::byte* first = &memory_[slab_bytes_ * num_blocks_ * place.slab + place.offset];
  CacheView view = backend_.cache_view(shape, first, num_blocks_);
  view.keys.block_stride = view.values.block_stride =
      static_cast<int64_t>(slab_bytes_ / size_of(shape.dtype));
  if (keys_only) {
    view.keys.head_stride /= 2;
    view.values = view.keys;
    view.packed = false;
  }
  return view;
}

void BlockPool::copy(const BlockCopy* copies, int count) const {
  if (count == 0) return;
  backend_.copy_blocks({.pool = memory_.get(),
                        .layers = slabs_,
                        .num_blocks = num_blocks_,
                        .block_bytes = slab_bytes_,
                        .copies = copies,
                        .count = count});
}

}  // namespace lockstep
