#include "runtime/scheduling/block_tables.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "core/arithmetic.h"

namespace lockstep {
namespace {

/// In the prefix index, cross-attention blocks are a run of this token under the request's salt.
constexpr TokenId kEncoded = -1;

/// How many positions before a query's own are kept. It is at least a block, since a full block
/// enters the prefix index as the child of the one before.
int kept_positions(int window, int block_size) { return std::max(window - 1, block_size); }

std::span<const BlockId> live_blocks(const Sequence& sequence) {
  return std::span(sequence.blocks).subspan(sequence.dropped_blocks);
}

}  // namespace

int most_live_blocks(int window, int block_size) {
  if (window == 0) return std::numeric_limits<int>::max();
  return ceil_div(kept_positions(window, block_size), block_size) + 1;
}

int BlockTables::blocks_behind_window(int position) const {
  if (window_ == 0) return 0;
  return std::max(0, position - kept_positions(window_, block_size_)) / block_size_;
}

int BlockTables::cross_count(const Task& task) const {
  return ceil_div(static_cast<int>(task.encoder_input.size()), block_size_);
}

std::vector<BlockId> BlockTables::cached_encoding(const Task& task) const {
  const int blocks = cross_count(task);
  std::vector<BlockId> match =
      allocator_.longest_match(task.cache_salt, std::vector(blocks * block_size_, kEncoded));
  if (std::ssize(match) < blocks) match.clear();
  return match;
}

int BlockTables::cached_tokens(const Task& task) const {
  if (!task.encoder_input.empty()) return cached_encoding(task).empty() ? 0 : task.input_length();
  const auto reusable = std::span(task.prompt).first(task.prompt.size() - 1);
  const std::string& salt = task.salt(task.is_long(task.prompt_length()));
  return static_cast<int>(allocator_.longest_match(salt, reusable).size()) * block_size_;
}

int BlockTables::own_blocks(const Sequence& sequence) const {
  const Task& task = *sequence.task;
  if (sequence.choice > 0 && sequence.generated() == 0 && task.resume.empty()) return 0;
  const int shared = task.sampling.n > 1 ? task.prompt_length() / block_size_ : 0;
  const auto held = static_cast<int>(sequence.blocks.size());
  return std::max(0, held - std::max(shared, sequence.dropped_blocks));
}

int BlockTables::admit(Sequence& sequence) {
  const Task& task = *sequence.task;
  // The last token is always computed, even on a full hit: sampling needs its logits. So is every
  // position that has yet to be scored.
  const size_t reusable = sequence.scoring() ? sequence.scored : sequence.length() - 1;
  std::vector<BlockId> blocks = allocator_.longest_match(
      sequence.salt(), std::span(sequence.tokens).first(sequence.borrows ? reusable : 0),
      task.digests);
  const auto hits = static_cast<int>(blocks.size());
  const int dropped = blocks_behind_window(hits * block_size_);
  const int live = std::min(ceil_div(sequence.length(), block_size_) - dropped,
                            most_live_blocks(window_, block_size_));
  std::vector<BlockId> cross = cached_encoding(task);

  std::vector<BlockId> reused(blocks.begin() + dropped, blocks.end());
  reused.insert(reused.end(), cross.begin(), cross.end());
  const auto in_use = std::ranges::count_if(
      reused, [&](BlockId block) { return allocator_.references(block) > 0; });
  const int missing =
      live + cross_count(task) - static_cast<int>(in_use) - allocator_.available_blocks();
  if (missing > 0) return missing;

  for (const BlockId block : reused) allocator_.retain(block);
  sequence.encoded = !cross.empty();
  std::fill_n(blocks.begin(), dropped, kNoBlock);
  allocator_.allocate(std::max(0, dropped + live - hits), blocks);
  if (cross.empty()) allocator_.allocate(cross_count(task), cross);
  sequence.blocks = std::move(blocks);
  sequence.cross_blocks = std::move(cross);
  sequence.dropped_blocks = dropped;
  sequence.remembered_blocks = hits;
  sequence.trust = hits > 0 ? Sequence::Trust::borrowed : Sequence::Trust::computed;
  sequence.planned = hits * block_size_;
  sequence.admitted = true;
  return 0;
}

bool BlockTables::make_writable(Sequence& sequence, std::vector<BlockCopy>& copies) {
  std::vector<BlockId>& blocks = sequence.blocks;
  const size_t index = sequence.planned / block_size_;
  if (index < blocks.size() && allocator_.references(blocks[index]) == 1) {
    // Another choice may have filled it, in a step planned before the two came to share it.
    allocator_.forget(blocks[index]);
    return true;
  }
  const std::optional<BlockId> block = allocator_.allocate();
  if (!block) return false;
  if (index == blocks.size()) {
    blocks.push_back(*block);
  } else {
    copies.push_back({.from = blocks[index], .to = *block});
    blocks[index] = *block;
  }
  return true;
}

int BlockTables::extend(Sequence& sequence, int wanted) {
  const auto room = [&] { return std::ssize(sequence.blocks) * block_size_ - sequence.planned; };
  while (room() < wanted && allocator_.available_blocks() > 0) {
    sequence.blocks.push_back(*allocator_.allocate());
  }
  return static_cast<int>(std::min<int64_t>(wanted, room()));
}

void BlockTables::share_prompt(const Sequence& parent, Sequence& child) {
  const int length = parent.task->prompt_length();
  child.blocks.assign(parent.blocks.begin(), parent.blocks.begin() + ceil_div(length, block_size_));
  child.dropped_blocks = blocks_behind_window(length - 1);
  std::fill_n(child.blocks.begin(), child.dropped_blocks, kNoBlock);
  child.cross_blocks = parent.cross_blocks;
  child.encoded = parent.encoded;
  child.trust = parent.trust;
  for (const BlockId block : live_blocks(child)) allocator_.retain(block);
  for (const BlockId block : child.cross_blocks) allocator_.retain(block);
  child.admitted = true;
  child.planned = length - 1;
  child.remembered_blocks = std::min(parent.remembered_blocks, child.planned / block_size_);
}

void BlockTables::remember(Sequence& sequence, int computed) {
  if (!prefix_caching_) return;
  for (int& index = sequence.remembered_blocks; index < computed / block_size_; ++index) {
    allocator_.remember(
        sequence.blocks[index],
        {.parent = index > 0 ? sequence.blocks[index - 1] : kNoBlock,
         .salt = sequence.salt(),
         .tokens = std::span(sequence.tokens).subspan(index * block_size_, block_size_),
         .digest = digest_of(index, sequence.task->digests)});
  }
}

void BlockTables::remember_encoding(const Sequence& sequence) {
  if (!prefix_caching_) return;
  const std::vector tokens(block_size_, kEncoded);
  BlockId parent = kNoBlock;
  for (const BlockId block : sequence.cross_blocks) {
    allocator_.remember(block, {.parent = parent, .salt = sequence.salt(), .tokens = tokens});
    parent = block;
  }
}

void BlockTables::forget(const Sequence& sequence) {
  allocator_.forget_matches(sequence.salt(), sequence.tokens, sequence.task->digests);
}

void BlockTables::slide_window(Sequence& sequence, int computed) {
  for (int& index = sequence.dropped_blocks; index < blocks_behind_window(computed); ++index) {
    release(std::exchange(sequence.blocks[index], kNoBlock));
  }
}

// The tail goes first, so that it is evicted first: it is of no use without its head.
void BlockTables::release(Sequence& sequence) {
  for (const auto blocks :
       {live_blocks(sequence), std::span<const BlockId>(sequence.cross_blocks)}) {
    std::for_each(blocks.rbegin(), blocks.rend(), [&](BlockId block) { release(block); });
  }
  sequence.blocks.clear();
  sequence.cross_blocks.clear();
  sequence.dropped_blocks = 0;
  sequence.admitted = false;
  sequence.long_rope = sequence.task->is_long(sequence.length());
}

}  // namespace lockstep
