#include "runtime/scheduling/block_tables.h"

#include <algorithm>
#include <utility>

#include "core/arithmetic.h"
#include "kvcache/host_tier.h"
#include "runtime/scheduling/prefix_mover.h"

namespace lockstep {
namespace {

/// In the prefix index, cross-attention blocks are a run of this token under the request's salt.
constexpr TokenId kEncoded = -1;

template <typename Visitor>
void for_each_block(const std::vector<BlockTable>& tables, Visitor visit) {
  for (const BlockTable& table : tables) {
    for (const BlockId block : table) {
      if (block != kNoBlock) visit(block);
    }
  }
}

}  // namespace

void BlockTables::offload(int host_blocks) {
  tier_ = std::make_shared<HostTier>(host_blocks);
  allocator_.offload_to(tier_.get());
}

PrefixMover BlockTables::mover() { return {layout_, allocator_, tier_.get()}; }

int BlockTables::cross_count(const Task& task) const {
  return ceil_div(static_cast<int>(task.encoder_input.size()), block_size_);
}

void BlockTables::trim(BlockTable& table, int group, int size, int position) const {
  table.resize(size);
  std::fill_n(table.begin(), layout_.blocks_behind(group, position), kNoBlock);
}

BlockTable BlockTables::cached_encoding(const Task& task) const {
  const int blocks = cross_count(task);
  BlockTable match =
      allocator_.longest_match(task.cache_salt, std::vector(blocks * block_size_, kEncoded));
  if (std::ssize(match) < blocks) match.clear();
  return match;
}

// From the end, since a block that is missing shortens the hit, and so moves the windows back.
BlockTables::Hit BlockTables::longest_hit(std::string_view salt, std::span<const TokenId> tokens,
                                          std::span<const EmbeddingDigest> digests) const {
  std::vector tables(groups_, allocator_.longest_match(salt, tokens, digests));
  const auto known = static_cast<int>(tables[0].size());
  const bool shared = known > 0 && allocator_.references(tables[0].back()) > 0;
  int hits = known;
  BlockTable state;
  for (int index = hits - 1; index >= 0; --index) {
    const auto own = tokens.subspan(index * block_size_, block_size_);
    if (layout_.state_blocks > 0 && index == hits - 1) {
      state = states_.find(tables[0][index], own);
      if (state.empty()) hits = index;
    }
    for (int group = 1; group < groups_ && index < hits; ++group) {
      if (index < layout_.blocks_behind(group, hits * block_size_)) continue;
      tables[group][index] =
          allocator_.find({.parent = tables[0][index], .tokens = own, .group = group});
      if (tables[group][index] == kNoBlock) hits = index;
    }
  }
  for (int group = 0; group < groups_; ++group)
    trim(tables[group], group, hits, hits * block_size_);
  if (hits == 0) state.clear();
  return {std::move(tables), std::move(state), known, shared};
}

int BlockTables::cached_tokens(const Task& task) const {
  if (!task.encoder_input.empty()) return cached_encoding(task).empty() ? 0 : task.input_length();
  const auto reusable = std::span(task.prompt).first(task.prompt.size() - 1);
  const std::string& salt = task.salt(task.is_long(task.prompt_length()));
  const int blocks = tier_ ? longest_with_host(layout_, *tier_, {.salt = salt, .tokens = reusable})
                           : static_cast<int>(longest_hit(salt, reusable, {}).tables[0].size());
  return blocks * block_size_;
}

int BlockTables::own_blocks(const Sequence& sequence) const {
  const Task& task = *sequence.task;
  if (sequence.choice > 0 && sequence.generated() == 0 && task.resume.empty()) return 0;
  const int shared = task.sampling.n > 1 ? task.prompt_length() / block_size_ : 0;
  int own = sequence.state.shared ? 0 : static_cast<int>(sequence.state.table.size());
  for (int group = 0; sequence.admitted && group < groups_; ++group) {
    const int first = std::max(shared, layout_.blocks_behind(group, sequence.window_position));
    own += std::max(0, static_cast<int>(sequence.tables[group].size()) - first);
  }
  return own;
}

int BlockTables::admit(Sequence& sequence) {
  sequence.restored_tokens = 0;
  return admit(sequence, tier_ && sequence.borrows);
}

int BlockTables::admit(Sequence& sequence, bool may_restore) {
  const Task& task = *sequence.task;
  // The last token is always computed, even on a full hit: sampling needs its logits. So is every
  // position that has yet to be scored.
  size_t reusable = sequence.scoring() ? sequence.scored : sequence.length() - 1;
  BlockTable routed;
  if (task.routes > 0) {
    routed = allocator_.longest_match(sequence.salt(), std::span(sequence.tokens).first(reusable),
                                      task.digests);
    reusable = static_cast<size_t>(routes_.known_blocks(routed)) * block_size_;
  }
  Hit hit =
      longest_hit(sequence.salt(),
                  std::span(sequence.tokens).first(sequence.borrows ? reusable : 0), task.digests);
  std::vector<BlockTable>& tables = hit.tables;
  const auto hits = static_cast<int>(tables[0].size());
  if (layout_.groups.back().cross) tables.push_back(cached_encoding(task));
  const bool encoded = layout_.groups.back().cross && !tables.back().empty();
  const auto lacking = [&](int group) {
    if (group == groups_) return encoded ? 0 : cross_count(task);
    const int behind = layout_.blocks_behind(group, hits * block_size_);
    return behind + layout_.blocks_in(group, sequence.length() - behind * block_size_) - hits;
  };

  int fresh = 0;
  for (int group = 0; group < std::ssize(tables); ++group) fresh += lacking(group);
  int found = 0;
  int missing = fresh - allocator_.available_blocks();
  const auto count = [&](BlockId block) {
    ++found;
    missing += allocator_.references(block) == 0;
  };
  for_each_block(tables, count);
  std::ranges::for_each(hit.state, count);
  // It uses up the snapshot only if the whole pool has no room for a second state.
  const bool own_state =
      hit.state.empty() || fresh + found + layout_.state_blocks <= allocator_.num_blocks();
  if (own_state) missing += layout_.state_blocks;
  const bool branches = states_.branches(hits * block_size_, hit.known_blocks * block_size_);
  const bool pins =
      hit.shared && (branches ? fresh + found + 2 * layout_.state_blocks <= allocator_.num_blocks()
                              : own_state && !hit.state.empty());
  if (pins && branches) missing += layout_.state_blocks;
  if (missing > 0) return missing;
  // Only now, or a prompt that must wait would bring its blocks back at every step.
  if (may_restore) {
    const Prefix prefix{sequence.salt(), std::span(sequence.tokens).first(reusable), task.digests,
                        task.lora ? std::string_view(task.lora->info.name) : std::string_view()};
    const int blocks = longest_with_host(layout_, *tier_, prefix);
    if (blocks > hits && mover().restore(prefix, blocks)) {
      sequence.restored_tokens = (blocks - hits) * block_size_;
      return admit(sequence, false);
    }
  }

  sequence.planned = sequence.window_position = hits * block_size_;
  if (task.routes > 0) routes_.restore(sequence, std::span(routed).first(hits));
  states_.start(sequence, hit.state, hit.known_blocks * block_size_);
  for_each_block(tables, [&](BlockId block) { allocator_.retain(block); });
  for (int group = 0; group < std::ssize(tables); ++group) {
    allocator_.allocate(lacking(group), tables[group]);
  }
  if (own_state) states_.make_writable(sequence, /*spares=*/true);
  if (pins) states_.pin(sequence, branches ? BlockTable() : hit.state);
  sequence.tables = std::move(tables);
  sequence.encoded = encoded;
  sequence.remembered_blocks = hits;
  sequence.trust = hits > 0 ? Sequence::Trust::borrowed : Sequence::Trust::computed;
  sequence.admitted = true;
  return 0;
}

bool BlockTables::make_writable(Sequence& sequence, std::vector<BlockCopy>& copies) {
  const auto tables = std::span(sequence.tables).first(groups_);
  const size_t index = sequence.planned / block_size_;
  const auto lacks_own = [&](const BlockTable& table) {
    return index == table.size() || allocator_.references(table[index]) > 1;
  };
  const auto lacking = std::ranges::count_if(tables, lacks_own) + states_.lacking(sequence);
  if (lacking > allocator_.available_blocks()) states_.unpin(sequence);
  if (lacking > allocator_.available_blocks()) return false;
  states_.make_writable(sequence);
  for (BlockTable& table : tables) {
    if (index == table.size()) {
      table.push_back(*allocator_.allocate());
    } else if (lacks_own(table)) {
      copies.push_back({.from = table[index], .to = *allocator_.allocate()});
      table[index] = copies.back().to;
    } else {
      // Another choice may have filled it, in a step planned before the two came to share it.
      allocator_.forget(table[index]);
    }
  }
  return true;
}

bool BlockTables::is_copied(const Sequence& sequence, std::span<const BlockCopy> copies) const {
  return std::ranges::any_of(
      std::span(sequence.tables).first(groups_), [&](const BlockTable& table) {
        return std::ranges::count(copies, table[sequence.planned / block_size_], &BlockCopy::to) >
               0;
      });
}

int BlockTables::extend(Sequence& sequence, int wanted) {
  wanted = states_.until_stop(sequence, wanted);
  const auto tables = std::span(sequence.tables).first(groups_);
  size_t size = std::ranges::min_element(tables, {}, std::ranges::size)->size();
  const auto room = [&] { return static_cast<int>(size) * block_size_ - sequence.planned; };
  const auto ends = [&](const BlockTable& table) { return table.size() == size; };
  for (; room() < wanted && std::ranges::count_if(tables, ends) <= allocator_.available_blocks();
       ++size) {
    for (BlockTable& table : tables) {
      if (ends(table)) table.push_back(*allocator_.allocate());
    }
  }
  return std::min(wanted, room());
}

int BlockTables::room_ahead(const Sequence& sequence) const {
  const auto tables = std::span(sequence.tables).first(groups_);
  const size_t size = std::ranges::min_element(tables, {}, std::ranges::size)->size();
  return static_cast<int>(size) * block_size_ - sequence.planned;
}

void BlockTables::shrink(Sequence& sequence) {
  const size_t size = ceil_div(sequence.length(), block_size_);
  for (BlockTable& table : std::span(sequence.tables).first(groups_)) {
    for (; table.size() > size; table.pop_back()) release(table.back());
  }
}

void BlockTables::share_prompt(const Sequence& parent, const BlockTable& state, Sequence& child) {
  if (std::ssize(state) < layout_.state_blocks) return;
  const int length = parent.task->prompt_length();
  child.planned = child.window_position = length - 1;
  child.tables = parent.tables;
  if (parent.routes) set_routes(child, 0, *parent.routes);
  for (int group = 0; group < groups_; ++group) {
    trim(child.tables[group], group, ceil_div(length, block_size_), child.planned);
  }
  for_each_block(child.tables, [&](BlockId block) { allocator_.retain(block); });
  states_.start(child, state, 0);
  child.encoded = parent.encoded;
  child.trust = parent.trust;
  child.admitted = true;
  child.remembered_blocks = std::min(parent.remembered_blocks, child.planned / block_size_);
}

void BlockTables::remember(Sequence& sequence, int computed) {
  if (!prefix_caching_) return;
  const BlockTable& chain = sequence.tables[0];
  const LoraVersion* lora = sequence.task->lora.get();
  for (int& index = sequence.remembered_blocks; index < computed / block_size_; ++index) {
    const auto tokens = std::span(sequence.tokens).subspan(index * block_size_, block_size_);
    allocator_.remember(chain[index], {.parent = index > 0 ? chain[index - 1] : kNoBlock,
                                       .salt = sequence.salt(),
                                       .tokens = tokens,
                                       .digest = digest_of(index, sequence.task->digests),
                                       .lora_name = lora ? lora->info.name : std::string_view()});
    routes_.store(sequence, index);
    for (int group = 1; group < groups_; ++group) {
      allocator_.remember(sequence.tables[group][index],
                          {.parent = chain[index], .tokens = tokens, .group = group});
    }
  }
}

void BlockTables::remember_encoding(const Sequence& sequence) {
  if (!prefix_caching_) return;
  const std::vector tokens(block_size_, kEncoded);
  BlockId parent = kNoBlock;
  for (const BlockId block : sequence.tables.back()) {
    allocator_.remember(block, {.parent = parent, .salt = sequence.salt(), .tokens = tokens});
    parent = block;
  }
}

// The other groups' blocks are found only through the first's.
void BlockTables::forget(const Sequence& sequence) {
  allocator_.forget_matches(sequence.salt(), sequence.tokens, sequence.task->digests);
}

void BlockTables::slide_window(Sequence& sequence, int computed) {
  const int before = std::exchange(sequence.window_position, computed);
  for (int group = 0; group < groups_; ++group) {
    const int end = layout_.blocks_behind(group, computed);
    for (int index = layout_.blocks_behind(group, before); index < end; ++index) {
      release(std::exchange(sequence.tables[group][index], kNoBlock));
    }
  }
}

// The tail goes first, so that it is evicted first: it is of no use without its head. What has left
// a window takes its place in that order too, or a shared prefix would go before any tail.
void BlockTables::release(Sequence& sequence) {
  const std::vector<BlockTable>& tables = sequence.tables;
  int size = 0;
  for (const BlockTable& table : tables) size = std::max(size, static_cast<int>(table.size()));
  for (int index = size - 1; index >= 0; --index) {
    states_.touch(sequence, (index + 1) * block_size_);
    for (int group = static_cast<int>(tables.size()) - 1; group >= 0; --group) {
      if (index >= std::ssize(tables[group])) continue;
      if (tables[group][index] != kNoBlock) {
        release(tables[group][index]);
      } else if (tables[0][index] != kNoBlock) {
        const auto tokens = std::span(sequence.tokens).subspan(index * block_size_, block_size_);
        allocator_.touch(
            allocator_.find({.parent = tables[0][index], .tokens = tokens, .group = group}));
      }
    }
  }
  states_.release(sequence);
  sequence.admitted = false;
  sequence.tables.clear();
  sequence.long_rope = sequence.task->is_long(sequence.length());
}

}  // namespace lockstep
