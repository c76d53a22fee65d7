#include "kvcache/cache_groups.h"

#include <functional>
#include <map>
#include <ranges>

#include "core/arithmetic.h"

namespace lockstep {
namespace {

constexpr int kEndless = 1 << 26;

/// How many positions before a query's own are kept. It is at least a block, since a full block
/// enters the prefix index as the child of the one before.
int kept_positions(const CacheGroup& group, int block_size) {
  return group.window > 0 ? std::max(group.window - 1, block_size) : kEndless;
}

int reach_of(const CacheNeed& need) {
  return need.positions.window > 0 ? need.positions.window : kEndless;
}

size_t width_of(const CacheNeed& need) {
  return size_t{need.keys_only ? 1U : 2U} * need.kv_heads * need.head_dim;
}

/// The slabs in a group, given how many each window fills, the widest first. The last group of a
/// window may have empty slabs. They cost a short sequence in every window, and a long one only in
/// the widest. Each group also costs a table, which counts as 1% of the memory.
int choose_group_size(std::span<const int> slabs) {
  const auto cost = [&](int size) {
    double groups = 0;
    double filled = 0;
    for (const int count : slabs) {
      groups += ceil_div(count, size);
      filled += count;
    }
    return groups * size / filled + 1.0 * round_up(slabs[0], size) / slabs[0] + groups / 100;
  };
  return std::ranges::min(std::views::iota(1, std::ranges::max(slabs) + 1), {}, cost);
}

}  // namespace

int CacheLayout::blocks_behind(int group, int position) const {
  return std::max(0, position - kept_positions(groups[group], block_size)) / block_size;
}

int CacheLayout::blocks_in(int group, int positions) const {
  return ceil_div(std::min(positions, kept_positions(groups[group], block_size) + block_size),
                  block_size);
}

int64_t CacheLayout::blocks_for(int positions, int encoded) const {
  int64_t blocks = ceil_div(encoded, block_size);
  for (int group = 0; group < decoder_groups(); ++group) blocks += blocks_in(group, positions);
  return blocks;
}

int CacheLayout::longest(int64_t blocks, int encoded) const {
  const auto fits = [&](int positions) { return blocks_for(positions, encoded) <= blocks; };
  const auto lengths = std::views::iota(1, kEndless);
  return static_cast<int>(std::ranges::partition_point(lengths, fits) - lengths.begin());
}

SlabPacker::Place SlabPacker::add(size_t size) {
  int slab = 0;
  while (slab < slabs() && filled_[slab] + size > slab_size_) ++slab;
  if (slab == slabs()) filled_.push_back(0);
  filled_[slab] += size;
  return {slab, filled_[slab] - size};
}

CacheLayout group_caches(std::span<const CacheNeed> needs, int block_size, int horizon) {
  struct Alike {
    SlabPacker packer;
    int reach = 0;
    int first_group = 0;
  };
  const size_t widest = width_of(std::ranges::max(needs, {}, width_of));
  std::map<int, Alike, std::greater<>> by_reach;
  const auto alike_of = [&](const CacheNeed& need) -> Alike& {
    return by_reach.try_emplace(std::min(reach_of(need), horizon), Alike{SlabPacker(widest)})
        .first->second;
  };
  std::vector<int> slab_of(needs.size());
  for (size_t index = 0; index < needs.size(); ++index) {
    if (needs[index].positions.cross || needs[index].state_size > 0) continue;
    Alike& alike = alike_of(needs[index]);
    alike.reach = std::max(alike.reach, reach_of(needs[index]));
    slab_of[index] = alike.packer.add(width_of(needs[index])).slab;
  }

  std::vector<int> slabs;
  slabs.reserve(by_reach.size());
  for (const auto& [reach, alike] : by_reach) slabs.push_back(alike.packer.slabs());
  const int size = choose_group_size(slabs);
  CacheLayout layout{.block_size = block_size, .groups = {}};
  for (auto& [reach, alike] : by_reach) {
    alike.first_group = static_cast<int>(layout.groups.size());
    layout.groups.insert(layout.groups.end(), ceil_div(alike.packer.slabs(), size),
                         {.window = alike.reach == kEndless ? 0 : alike.reach});
  }
  for (size_t index = 0; index < needs.size(); ++index) {
    if (needs[index].state_size > 0) {
      layout.group_of.push_back(0);
      continue;
    }
    const bool cross = needs[index].positions.cross;
    if (cross && !layout.groups.back().cross) layout.groups.push_back({.cross = true});
    layout.group_of.push_back(cross ? layout.decoder_groups()
                                    : alike_of(needs[index]).first_group + slab_of[index] / size);
  }
  return layout;
}

}  // namespace lockstep
