#include "kvcache/block_pool.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "core/dtype.h"
#include "core/fail.h"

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
    if (const int64_t floats = needs[&cache - caches_.data()].state_size) {
      cache.place.offset = state_bytes_;
      state_bytes_ += floats * sizeof(float);
      continue;
    }
    cache.place = packers[cache.group].add(cache.bytes());
    slabs_ = std::max(slabs_, cache.place.slab + 1);
  }
  constexpr size_t kLargestState = size_t{4} << 30;
  if (state_bytes_ > kLargestState) {
    reject(
        "a sequence's recurrent state has {} bytes on one rank, and the limit is 4 GiB; use more "
        "ranks",
        state_bytes_);
  }
}

int BlockPool::state_blocks() const {
  return static_cast<int>(ceil_div(state_bytes_, block_bytes()));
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

StateView BlockPool::state(int cache) const {
  return {.pool = reinterpret_cast<float*>(memory_.get()),
          .slabs = slabs_,
          .num_blocks = num_blocks_,
          .piece = static_cast<int>(slab_bytes_ / sizeof(float)),
          .first = static_cast<int>(caches_[cache].place.offset / sizeof(float))};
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

void BlockPool::read(int block, std::byte* image) const {
  backend_.copy_rows({.from = &memory_[slab_bytes_ * block],
                      .from_pitch = slab_bytes_ * num_blocks_,
                      .to = image,
                      .to_pitch = slab_bytes_,
                      .count = slabs_,
                      .bytes = slab_bytes_});
}

void BlockPool::write(const std::byte* image, int block) const {
  backend_.copy_rows({.from = image,
                      .from_pitch = slab_bytes_,
                      .to = &memory_[slab_bytes_ * block],
                      .to_pitch = slab_bytes_ * num_blocks_,
                      .count = slabs_,
                      .bytes = slab_bytes_});
}

}  // namespace lockstep
