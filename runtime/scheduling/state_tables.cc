#include "runtime/scheduling/state_tables.h"

#include <algorithm>
#include <array>
#include <utility>

namespace lockstep {
namespace {

/// An answer's one snapshot moves on by so many blocks, and a branch must save as many to get one.
constexpr int kSnapshotSpacing = 4;
/// A snapshot that takes so many times the room of the keys that it saves is evicted first.
constexpr int kWasteful = 8;

}  // namespace

BlockTable StateTables::find(BlockId block, std::span<const TokenId> tokens) const {
  BlockTable table;
  for (int index = 0; index < size_; ++index) {
    const BlockId found =
        allocator_.find({.parent = block, .tokens = tokens, .group = first_group_ + index});
    if (found == kNoBlock) return {};
    table.push_back(found);
  }
  return table;
}

bool StateTables::branches(int hit, int known) const {
  return size_ > 0 && known - hit >= kSnapshotSpacing * block_size_;
}

void StateTables::pin(Sequence& sequence, const BlockTable& snapshot) {
  for (const BlockId block : snapshot) allocator_.retain(block);
  sequence.state.pinned = snapshot;
  if (snapshot.empty()) allocator_.allocate(size_, sequence.state.pinned);
}

void StateTables::start(Sequence& sequence, const BlockTable& shared, int known) {
  sequence.state = {.table = shared,
                    .shared = !shared.empty(),
                    .start = sequence.planned,
                    .branch = branches(sequence.planned, known) ? known : 0};
  for (const BlockId block : shared) allocator_.retain(block);
}

int StateTables::lacking(const Sequence& sequence) const {
  const auto is_held = [&](BlockId block) { return allocator_.references(block) > 1; };
  const Sequence::State& state = sequence.state;
  return state.table.empty() || (state.shared && std::ranges::any_of(state.table, is_held)) ? size_
                                                                                            : 0;
}

void StateTables::move_on(Sequence& sequence) {
  sequence.state.source = std::exchange(sequence.state.table, {});
  allocator_.allocate(size_, sequence.state.table);
}

void StateTables::make_writable(Sequence& sequence, bool spares) {
  if (spares || lacking(sequence) > 0) {
    move_on(sequence);
  } else if (sequence.state.shared) {
    for (const BlockId block : sequence.state.table) allocator_.forget(block);
  }
  sequence.state.shared = false;
}

int StateTables::prompt_stop(const Sequence& sequence) const {
  return prefix_caching_ ? (sequence.task->prompt_length() - 1) / block_size_ * block_size_ : 0;
}

int StateTables::fork_stop(const Sequence& sequence) {
  const Task& task = *sequence.task;
  const bool forks = task.sampling.n > 1 && task.max_tokens > 0 && task.resume.empty() &&
                     sequence.choice == 0 && sequence.generated() == 0;
  return forks ? task.prompt_length() - 1 : 0;
}

bool StateTables::is_answer_stop(const Sequence& sequence, int position) const {
  return prefix_caching_ && position >= sequence.task->prompt_length() &&
         position % (kSnapshotSpacing * block_size_) == 0;
}

bool StateTables::keeps_snapshot(const Sequence& sequence, int position) const {
  return position == prompt_stop(sequence) || position == sequence.state.branch ||
         is_answer_stop(sequence, position);
}

int StateTables::until_stop(const Sequence& sequence, int wanted) const {
  if (size_ == 0) return wanted;
  for (const int stop : {sequence.state.branch, prompt_stop(sequence), fork_stop(sequence)}) {
    if (stop > sequence.planned) wanted = std::min(wanted, stop - sequence.planned);
  }
  return wanted;
}

int StateTables::before_answer_stop(int length, int wanted) const {
  const int spacing = kSnapshotSpacing * block_size_;
  return size_ > 0 && prefix_caching_ ? std::min(wanted, spacing - 1 - length % spacing) : wanted;
}

// This comes after the step has been shared out, so a snapshot takes only blocks that are left.
BlockTable StateTables::take_source(Sequence& sequence) {
  const int position = sequence.planned;
  if (position > 0 && position == sequence.state.branch) unpin(sequence);
  if (size_ > 0 && position > 0 && sequence.state.source.empty() &&
      (keeps_snapshot(sequence, position) || position == fork_stop(sequence)) &&
      allocator_.available_blocks() >= size_) {
    move_on(sequence);
  }
  return std::exchange(sequence.state.source, {});
}

BlockId StateTables::anchor(const Sequence& sequence, int position) const {
  const int blocks = position / block_size_;
  if (blocks == 0 || blocks > sequence.remembered_blocks) return kNoBlock;
  return sequence.tables[0][blocks - 1];
}

std::span<const TokenId> StateTables::tokens_before(const Sequence& sequence, int position) const {
  return std::span(sequence.tokens).subspan(position - block_size_, block_size_);
}

BlockTable StateTables::snapshot_at(const Sequence& sequence, int position) const {
  const BlockId block = anchor(sequence, position);
  return block == kNoBlock ? BlockTable() : find(block, tokens_before(sequence, position));
}

void StateTables::remember(Sequence& sequence, const BlockTable& source, int position) {
  if (source.empty() || !keeps_snapshot(sequence, position)) return;
  const BlockId parent = anchor(sequence, position);
  if (parent == kNoBlock) return;
  for (int index = 0; index < size_; ++index) {
    allocator_.remember(source[index], {.parent = parent,
                                        .tokens = tokens_before(sequence, position),
                                        .group = first_group_ + index});
  }
  if (position == sequence.state.branch && allocator_.references(parent) > 1) {
    // Of two that computed it side by side, both keep the same.
    if (const BlockTable kept = snapshot_at(sequence, position); !kept.empty()) pin(sequence, kept);
  }
  if (!is_answer_stop(sequence, position)) return;
  const int before = std::exchange(sequence.state.answer_snapshot, position);
  for (const BlockId block : snapshot_at(sequence, before)) allocator_.discard(block);
}

bool StateTables::is_wasteful(int position) const {
  return position / block_size_ * kWasteful < size_;
}

void StateTables::touch(const Sequence& sequence, int position) {
  if (size_ == 0) return;
  const Sequence::State& state = sequence.state;
  const std::array own = {state.start, state.branch, prompt_stop(sequence), state.answer_snapshot};
  if (std::ranges::count(own, position) == 0) return;
  for (const BlockId block : snapshot_at(sequence, position)) {
    is_wasteful(position) ? allocator_.demote(block) : allocator_.touch(block);
  }
}

// The first block is evicted first, and is the first that `find` looks for.
void StateTables::release(const BlockTable& table) {
  for (const BlockId block : table) allocator_.release(block);
}

void StateTables::release_source(const BlockTable& source, int position) {
  release(source);
  if (!is_wasteful(position)) return;
  for (const BlockId block : source) allocator_.demote(block);
}

void StateTables::release(Sequence& sequence) {
  release(sequence.state.pinned);
  release(sequence.state.source);
  release(sequence.state.table);
  sequence.state = {};
}

}  // namespace lockstep
