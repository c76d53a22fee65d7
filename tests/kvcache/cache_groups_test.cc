#include "kvcache/cache_groups.h"

#include <map>
#include <vector>

#include "tests/support/property.h"

namespace lockstep {
namespace {

/// Layers of one size, of which every `period`-th is full.
std::vector<CacheNeed> alternating(int layers, int period, int window) {
  std::vector<CacheNeed> needs(layers, {{.window = window}, 16, 128});
  for (int layer = period - 1; layer < layers; layer += period) needs[layer].positions.window = 0;
  return needs;
}

TEST(CacheGroups, LayersThatAreAlikeAreOneGroup) {
  EXPECT_EQ(group_caches(alternating(32, 1, 0), 16, 8192).groups.size(), 1);
  for (const int horizon : {0, 1024}) {
    const CacheLayout layout = group_caches(alternating(62, 6, 1024), 16, horizon);
    ASSERT_EQ(layout.groups.size(), 1);
    EXPECT_EQ(layout.groups[0].window, 0);
  }
}

TEST(CacheGroups, GemmasPatternsWasteLittle) {
  for (const auto& [layers, period] : {std::pair(26, 2), {26, 6}, {34, 6}, {48, 6}, {62, 6}}) {
    const CacheLayout layout = group_caches(alternating(layers, period, 1024), 16, 131072);
    const auto size = std::ranges::count(layout.group_of, 0);
    EXPECT_LE(size * layout.decoder_groups(), 1.08 * layers) << layers;
    const int full = layers / period;
    const double least = full * 8192.0 + (layers - full) * 64.0;
    EXPECT_LE(size * layout.blocks_for(131072), 1.01 * least) << layers;
  }
}

TEST(CacheGroups, EveryCacheKeepsWhatItSeesAndTheWidestComesFirst) {
  expect_property([] {
    std::vector<CacheNeed> needs(pick(1, 40));
    for (CacheNeed& need : needs) need = {{.window = 5 * pick(0, 3)}, pick(1, 4), 8 * pick(1, 2)};
    if (pick(0, 3) == 0) needs.push_back({{.cross = true}, 2, 8});
    const CacheLayout layout = group_caches(needs, 4, pick(0, 20));
    std::map<int, int> members;
    for (size_t index = 0; index < needs.size(); ++index) {
      const CacheGroup& group = layout.groups.at(layout.group_of.at(index));
      RC_ASSERT(group.cross == needs[index].positions.cross);
      RC_ASSERT(group.first_seen(99) <= needs[index].positions.first_seen(99));
      RC_ASSERT(group.cross || layout.groups[0].first_seen(99) <= group.first_seen(99));
      ++members[layout.group_of[index]];
    }
    RC_ASSERT(members.size() == layout.groups.size());

    const int blocks = pick(0, 200);
    const int longest = layout.longest(blocks);
    RC_ASSERT(layout.blocks_for(longest) <= blocks);
    RC_ASSERT(longest > 1 << 24 || layout.blocks_for(longest + 1) > blocks);
  });
}

}  // namespace
}  // namespace lockstep
