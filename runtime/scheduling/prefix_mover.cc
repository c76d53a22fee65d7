#include "runtime/scheduling/prefix_mover.h"

#include <algorithm>
#include <ranges>

#include "kvcache/host_tier.h"

namespace lockstep {
namespace {

using Node = HostTier::Node;

BlockContent content_of(const CacheLayout& layout, const Prefix& prefix, const PrefixBlock& place,
                        BlockId parent = kNoBlock) {
  const auto tokens = prefix.tokens.subspan(place.index * layout.block_size, layout.block_size);
  if (place.group > 0) return {.parent = parent, .tokens = tokens, .group = place.group};
  return {.parent = parent,
          .salt = prefix.salt,
          .tokens = tokens,
          .digest = digest_of(place.index, prefix.digests),
          .lora_name = prefix.lora_name};
}

/// `find(parent, place)` gives a block's handle, or `none`. It goes from the end, since a block
/// that is missing shortens the hit, and so moves the windows back.
template <typename Handle, typename Find>
int longest(const CacheLayout& layout, const Prefix& prefix, Handle none, const Find& find) {
  std::vector<Handle> chain;
  for (int index = 0; index < std::ssize(prefix.tokens) / layout.block_size; ++index) {
    const Handle next = find(index > 0 ? chain.back() : none, PrefixBlock{0, index});
    if (next == none) break;
    chain.push_back(next);
  }
  const int groups = layout.decoder_groups();
  auto blocks = static_cast<int>(chain.size());
  for (int index = blocks - 1; index >= 0; --index) {
    for (int group = 1; group < groups + layout.state_blocks && index < blocks; ++group) {
      if (index < (group < groups ? first_needed(layout, group, blocks) : blocks - 1)) continue;
      if (find(chain[index], PrefixBlock{group, index}) == none) blocks = index;
    }
  }
  return blocks;
}

}  // namespace

// The first group's chain must be whole, and which layers of its window it has depends on the
// ranks.
int first_needed(const CacheLayout& layout, int group, int blocks) {
  if (layout.groups[group].window == layout.groups[0].window) return 0;
  return layout.blocks_behind(group, blocks * layout.block_size);
}

int longest_with_host(const CacheLayout& layout, const HostTier& tier, const Prefix& prefix) {
  return longest<const Node*>(layout, prefix, nullptr,
                              [&](const Node* parent, const PrefixBlock& place) {
                                return tier.find(parent, content_of(layout, prefix, place));
                              });
}

std::vector<PrefixBlock> PrefixMover::needed(int blocks) const {
  const int groups = layout_.decoder_groups();
  std::vector<PrefixBlock> places;
  for (int index = 0; index < blocks; ++index) {
    for (int group = 0; group < groups; ++group) {
      if (index >= first_needed(layout_, group, blocks)) places.push_back({group, index});
    }
  }
  for (int part = 0; blocks > 0 && part < layout_.state_blocks; ++part) {
    places.push_back({groups + part, blocks - 1});
  }
  return places;
}

std::vector<PrefixBlock> PrefixMover::find_in_pool(const Prefix& prefix, int blocks) const {
  std::vector<PrefixBlock> places = needed(blocks);
  BlockId parent = kNoBlock;
  for (PrefixBlock& place : places) {
    place.block = allocator_.find(content_of(layout_, prefix, place, parent));
    if (place.group > 0) continue;
    if (place.block == kNoBlock) break;
    parent = place.block;
  }
  return places;
}

bool PrefixMover::hold(std::span<const PrefixBlock> places) {
  const auto unused = std::ranges::count_if(places, [&](const PrefixBlock& place) {
    return place.block == kNoBlock || allocator_.references(place.block) == 0;
  });
  if (unused > allocator_.available_blocks()) return false;
  for (const PrefixBlock& place : places) {
    if (place.block != kNoBlock) allocator_.retain(place.block);
  }
  return true;
}

// The tail goes first, so that it is evicted first.
void PrefixMover::release(std::span<const PrefixBlock> places) {
  for (const PrefixBlock& place : std::views::reverse(places)) allocator_.release(place.block);
}

bool PrefixMover::restore(const Prefix& prefix, int blocks) {
  std::vector<PrefixBlock> places = needed(blocks);
  std::vector<Node*> nodes;
  nodes.reserve(places.size());
  const Node* above = nullptr;
  for (PrefixBlock& place : places) {
    Node* node = nodes.emplace_back(tier_->find(above, content_of(layout_, prefix, place)));
    if (!node->blocks.empty()) place.block = node->blocks.front();
    if (place.group == 0) above = node;
  }
  if (!hold(places)) return false;
  for (Node* node : nodes) tier_->reserve(*node);

  BlockId parent = kNoBlock;
  for (size_t at = 0; at < places.size(); ++at) {
    PrefixBlock& place = places[at];
    const BlockContent content = content_of(layout_, prefix, place, parent);
    if (place.block == kNoBlock) {
      place.block = *allocator_.allocate();
      tier_->load(*nodes[at], place.block);
    } else if (allocator_.find(content) != place.block) {
      allocator_.forget(place.block);  // It outlived its parent, and must hang from the new one.
    }
    allocator_.remember(place.block, content);
    if (place.group == 0) parent = place.block;
  }
  release(places);
  return true;
}

std::vector<PrefixBlock> PrefixMover::locate(const Prefix& prefix) {
  const auto in_pool = [&] {
    return longest(layout_, prefix, kNoBlock, [&](BlockId parent, const PrefixBlock& place) {
      return allocator_.find(content_of(layout_, prefix, place, parent));
    });
  };
  const int blocks = tier_ ? longest_with_host(layout_, *tier_, prefix) : 0;
  if (blocks > in_pool()) restore(prefix, blocks);
  return find_in_pool(prefix, in_pool());
}

std::optional<std::vector<PrefixBlock>> PrefixMover::insert(const Prefix& prefix) {
  std::vector<PrefixBlock> places =
      find_in_pool(prefix, static_cast<int>(prefix.tokens.size()) / layout_.block_size);
  if (!hold(places)) return std::nullopt;
  std::vector<PrefixBlock> fresh;
  BlockId parent = kNoBlock;
  for (PrefixBlock& place : places) {
    if (place.block == kNoBlock) {
      place.block = *allocator_.allocate();
      allocator_.remember(place.block, content_of(layout_, prefix, place, parent));
      fresh.push_back(place);
    }
    if (place.group == 0) parent = place.block;
  }
  release(places);
  return fresh;
}

void PrefixMover::discard(std::span<const PrefixBlock> blocks) {
  for (const PrefixBlock& place : blocks) allocator_.discard(place.block);
}

}  // namespace lockstep
