#include "kvcache/block_allocator.h"

#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "tests/support/property.h"

namespace lockstep {
namespace {

using Tokens = std::vector<TokenId>;
using Blocks = std::vector<BlockId>;
constexpr size_t kBlockSize = 2;

uint64_t constant_hash(const void*, size_t, uint64_t) { return 7; }

/// Fills fresh blocks with `tokens`, as far as the pool allows.
Blocks store(BlockAllocator& allocator, const Tokens& tokens, std::string_view salt = "") {
  Blocks blocks;
  for (size_t at = 0; at < tokens.size(); at += kBlockSize) {
    const std::optional<BlockId> block = allocator.allocate();
    if (!block) break;
    allocator.remember(*block, {.parent = blocks.empty() ? kNoBlock : blocks.back(),
                                .salt = salt,
                                .tokens = std::span(tokens).subspan(at, kBlockSize)});
    blocks.push_back(*block);
  }
  return blocks;
}

void release(BlockAllocator& allocator, Blocks blocks) {
  for (; !blocks.empty(); blocks.pop_back()) allocator.release(blocks.back());
}

TEST(BlockAllocator, RunningOutIsAReturnValue) {
  BlockAllocator allocator(1, kBlockSize);
  EXPECT_EQ(allocator.allocate(), 0);
  EXPECT_EQ(allocator.allocate(), std::nullopt);
}

TEST(BlockAllocator, ReusesTouchedBlocksBeforeFreshOnes) {
  BlockAllocator allocator(100, kBlockSize);
  const BlockId first = *allocator.allocate();
  allocator.allocate();
  allocator.release(first);
  EXPECT_EQ(allocator.allocate(), first);
}

TEST(BlockAllocator, EvictsOnlyWhenNothingIsFreeAndThenTheLeastRecentlyUsed) {
  BlockAllocator allocator(3, kBlockSize);
  const Blocks older = store(allocator, {1, 2});
  const Blocks newer = store(allocator, {3, 4});
  release(allocator, older);
  release(allocator, newer);
  allocator.retain(older[0]);
  allocator.release(older[0]);

  allocator.allocate();
  EXPECT_EQ(allocator.evictions(), 0);
  EXPECT_EQ(allocator.allocate(), newer[0]);
  EXPECT_EQ(allocator.evictions(), 1);
  EXPECT_EQ(allocator.longest_match("", Tokens{1, 2}), older);
  EXPECT_EQ(allocator.longest_match("", Tokens{3, 4}), Blocks{});
}

TEST(BlockAllocator, AllocatingManyAtOnceForgetsOnlyTheEvicted) {
  BlockAllocator allocator(4, kBlockSize);
  const Blocks cached = store(allocator, {1, 2, 3, 4, 5, 6});
  release(allocator, cached);
  Blocks blocks = {kNoBlock};
  allocator.allocate(3, blocks);
  EXPECT_EQ(blocks, (Blocks{kNoBlock, 3, cached[2], cached[1]}));
  EXPECT_EQ(allocator.evictions(), 2);
  EXPECT_EQ(allocator.longest_match("", Tokens{1, 2, 3, 4, 5, 6}), Blocks{cached[0]});
}

TEST(BlockAllocator, EqualHashesGiveNoFalseHit) {
  BlockAllocator allocator(8, kBlockSize, constant_hash);
  const Blocks first = store(allocator, {1, 2, 5, 6});
  const Blocks second = store(allocator, {3, 4, 7, 8});
  EXPECT_EQ(allocator.longest_match("", Tokens{1, 2, 5, 6, 9}), first);
  EXPECT_EQ(allocator.longest_match("", Tokens{3, 4, 5, 6}), Blocks{second[0]});
  EXPECT_EQ(allocator.longest_match("", Tokens{5, 6}), Blocks{});
  EXPECT_EQ(allocator.longest_match("tenant", Tokens{1, 2}), Blocks{});
}

TEST(BlockAllocator, KeepsOneCopyOfAPrefixThatWasComputedTwice) {
  BlockAllocator allocator(8, kBlockSize);
  const Blocks shorter = store(allocator, {1, 2});
  const Blocks longer = store(allocator, {1, 2, 3, 4});
  release(allocator, longer);
  release(allocator, shorter);
  EXPECT_EQ(allocator.cached_blocks(), 2);
  EXPECT_EQ(allocator.longest_match("", Tokens{1, 2, 3, 4}), (Blocks{shorter[0], longer[1]}));
}

TEST(BlockAllocator, APrefixThatIsComputedAgainCountsAsUsed) {
  BlockAllocator allocator(3, kBlockSize);
  const Blocks first = store(allocator, {1, 2});
  release(allocator, first);
  release(allocator, store(allocator, {3, 4}));
  release(allocator, store(allocator, {1, 2}));
  store(allocator, {5, 6, 7, 8});
  EXPECT_EQ(allocator.longest_match("", Tokens{1, 2}), first);
}

TEST(BlockAllocator, FindsTheTwinOfAChildThroughEitherParent) {
  BlockAllocator allocator(8, kBlockSize);
  const Blocks first = store(allocator, {1, 2});
  const Blocks second = store(allocator, {1, 2, 3, 4});
  const BlockId child = *allocator.allocate();
  allocator.remember(child, {.parent = first[0], .tokens = Tokens{3, 4}});
  release(allocator, {first[0], child});
  release(allocator, second);
  EXPECT_EQ(allocator.cached_blocks(), 2);
}

TEST(BlockAllocator, NoBlockIsLeakedOrOwnedTwiceAndEveryHitIsTrue) {
  expect_property([] {
    const int pool = pick(1, 24);
    BlockAllocator allocator(pool, kBlockSize, pick(0, 1) ? constant_hash : nullptr);
    std::vector<Blocks> owners;
    std::map<BlockId, int> references;
    std::map<BlockId, std::tuple<std::string, Tokens, int>> contents;
    const int groups = pick(1, 4);

    for (int turn = pick(1, 60); turn > 0; --turn) {
      const std::string salt(pick(0, 1), 's');
      Tokens tokens(kBlockSize * pick(1, 3));
      for (TokenId& token : tokens) token = pick(0, 3) / 3;
      const auto content = [&](size_t index, int group = 0) {
        return std::tuple(salt, Tokens(tokens.data(), tokens.data() + (index + 1) * kBlockSize),
                          group);
      };
      const auto beside = [&](const Blocks& chain, size_t index, int group) {
        return BlockContent{.parent = chain[index],
                            .tokens = std::span(tokens).subspan(index * kBlockSize, kBlockSize),
                            .group = group};
      };
      const int action = pick(0, 3);
      if (action == 0) {
        const int available = allocator.available_blocks();
        const Blocks blocks = owners.emplace_back(store(allocator, tokens, salt));
        RC_ASSERT(blocks.size() == std::min<size_t>(available, tokens.size() / kBlockSize));
        for (size_t i = 0; i < blocks.size(); ++i) {
          RC_ASSERT(blocks[i] >= 0 && blocks[i] < pool);
          RC_ASSERT(++references[blocks[i]] == 1);
          contents[blocks[i]] = content(i);
          // Each of the other groups' blocks has an owner of its own, as when a window slides.
          for (int group = 1; group < groups && allocator.available_blocks() > 0; ++group) {
            const BlockId block = owners.emplace_back(1, *allocator.allocate()).front();
            allocator.remember(block, beside(blocks, i, group));
            RC_ASSERT(++references[block] == 1);
            contents[block] = content(i, group);
            RC_ASSERT(contents.at(allocator.find(beside(blocks, i, group))) == content(i, group));
          }
        }
      } else if (action == 1) {
        const Blocks blocks = owners.emplace_back(allocator.longest_match(salt, tokens));
        for (size_t i = 0; i < blocks.size(); ++i) {
          RC_ASSERT(contents.at(blocks[i]) == content(i));
          allocator.retain(blocks[i]);
          ++references[blocks[i]];
          for (int group = 1; group < groups; ++group) {
            const BlockId block = allocator.find(beside(blocks, i, group));
            if (block == kNoBlock) continue;
            RC_ASSERT(contents.at(block) == content(i, group));
            allocator.retain(block);
            ++references[block];
            owners.push_back({block});
          }
        }
      } else if (!owners.empty()) {
        std::swap(owners[pick(0, static_cast<int>(owners.size()) - 1)], owners.back());
        for (const BlockId block : owners.back()) --references[block];
        release(allocator, owners.back());
        owners.pop_back();
      }
      std::erase_if(references, [](const auto& item) { return item.second == 0; });
      RC_ASSERT(allocator.used_blocks() == std::ssize(references));
      RC_ASSERT(allocator.available_blocks() == pool - std::ssize(references));
    }
  });
}

}  // namespace
}  // namespace lockstep
