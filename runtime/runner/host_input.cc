#include "runtime/runner/host_input.h"

#include <algorithm>
#include <functional>
#include <tuple>
#include <unordered_set>

#include "core/arithmetic.h"
#include "core/fail.h"
#include "runtime/engine/request_checks.h"

namespace lockstep {

Unpadded::Unpadded(const Input& input, std::string name, const ModelInfo& model)
    : name_(std::move(name)) {
  if (input.tokens.empty() == input.embeddings.empty()) {
    reject_field(
        "input", "{} has {}; give one of the two", name_,
        input.tokens.empty() ? "neither tokens nor embeddings" : "both tokens and embeddings");
  }
  const size_t length =
      input.tokens.size() + count_embeddings("embeddings", input.embeddings, model);
  const std::vector<uint8_t>& mask = input.mask;
  if (!mask.empty() && mask.size() != length) {
    reject_field("mask", "{} has {} positions, but its mask has {}; give one entry for each", name_,
                 length, mask.size());
  }
  const auto begin = std::find_if_not(mask.begin(), mask.end(), std::logical_not());
  const auto end = std::find(begin, mask.end(), 0);
  if (!std::all_of(end, mask.end(), std::logical_not())) {
    reject_field("mask", "the mask of {} has a gap at {}; pad only on the left or the right", name_,
                 end - mask.begin());
  }
  first_ = static_cast<int>(begin - mask.begin());
  const size_t count = mask.empty() ? length : end - begin;
  if (input.tokens.empty()) {
    const size_t width = model.hidden_size;
    embeddings_ = std::span(input.embeddings).subspan(first_ * width, count * width);
    check_finite("embeddings", embeddings_);
    tokens_.assign(count, kEmbedded);
  } else {
    const auto tokens = std::span(input.tokens).subspan(first_, count);
    check_tokens("tokens", tokens, model);
    tokens_.assign(tokens.begin(), tokens.end());
  }
}

int Unpadded::place_of(int index) const {
  if (count() == 0) {
    reject_field("logits_at",
                 "{} is all padding, so it has no logits; ask for none, and draw nothing", name_);
  }
  if (index == -1) return count() - 1;
  if (index < first_ || index >= first_ + count()) {
    reject_field("logits_at",
                 "{} wants logits at {}, but apart from padding it has positions {} to {}; "
                 "name one of those, or -1",
                 name_, index, first_, first_ + count() - 1);
  }
  return index - first_;
}

/// The blocks that hold positions [first, end). Any other entry may be -1.
std::span<const BlockId> SlotLedger::checked_table(const Unpadded& owner, const char* field,
                                                   std::span<const BlockId> blocks, int first,
                                                   int end) const {
  const int first_needed = first / model_.block_size;
  const int needed = ceil_div(end, model_.block_size);
  if (std::ssize(blocks) < needed) {
    reject_field(
        field, "{} has {} in {}, but its {} positions need {} of {} each; give a longer table",
        owner.name(), blocks.size() == 1 ? "1 block" : fmt::format("{} blocks", blocks.size()),
        field, end, needed, model_.block_size);
  }
  for (int index = 0; index < std::ssize(blocks); ++index) {
    const BlockId lowest = index >= first_needed && index < needed ? 0 : kNoBlock;
    if (blocks[index] < lowest || blocks[index] >= model_.num_blocks) {
      reject_field(field, "{} has block {} at {}[{}], but the pool's ids run from 0 to {}",
                   owner.name(), blocks[index], field, index, model_.num_blocks - 1);
    }
  }
  return blocks.subspan(first_needed, needed - first_needed);
}

void SlotLedger::add_uses(const Unpadded& owner, std::span<const BlockId> blocks, int first,
                          int end, bool writes) {
  const int size = model_.block_size;
  for (int start = first / size * size; start < end; start += size) {
    uses_.push_back({.block = blocks[start / size],
                     .first_slot = std::max(first - start, 0),
                     .end_slot = std::min(end - start, size),
                     .writes = writes,
                     .owner = &owner});
  }
}

void SlotLedger::add_sequence(const Unpadded& input, int position,
                              std::span<const BlockId> blocks) {
  if (position < 0 || position > model_.max_model_len - input.count()) {
    reject_field("position",
                 "{} has {} tokens from position {}, but positions run from 0 to {}; shorten "
                 "it or raise max_model_len",
                 input.name(), input.count(), position, model_.max_model_len - 1);
  }
  const int end = position + input.count();
  const int first_seen = CacheGroup{.window = model_.sliding_window}.first_seen(position);
  const auto seen = checked_table(input, "blocks", blocks, first_seen, end);

  const size_t first_use = uses_.size();
  add_uses(input, blocks, position, end, true);
  const auto written = std::span(uses_).subspan(first_use);
  std::ranges::sort(written, {}, &Use::block);
  for (const BlockId block : seen.first(seen.size() - written.size())) {
    if (std::ranges::binary_search(written, block, {}, &Use::block)) {
      reject_field("blocks",
                   "{} has block {} twice, and would write over its own keys; give each part "
                   "of a sequence its own block",
                   input.name(), block);
    }
  }
}

void SlotLedger::add_cross(const Unpadded& owner, int length, std::span<const BlockId> blocks,
                           bool writes) {
  if (length < 1 || length > model_.max_model_len) {
    reject_field(writes ? "input" : "encoder_length",
                 "{} has an encoder input of {} tokens, but it must "
                 "have from 1 to {}",
                 owner.name(), length, model_.max_model_len);
  }
  checked_table(owner, "cross_blocks", blocks, 0, length);
  add_uses(owner, blocks, 0, length, writes);
}

void SlotLedger::check() {
  std::ranges::sort(uses_, {},
                    [](const Use& use) { return std::tuple(use.block, use.first_slot); });
  // Of the uses so far in this block, the one that reaches furthest. Reads all start at slot 0.
  const Use* furthest = nullptr;
  for (const Use& use : uses_) {
    const bool overlaps =
        furthest && furthest->block == use.block && use.first_slot < furthest->end_slot;
    if (overlaps && (use.writes || furthest->writes)) {
      reject_field("blocks",
                   "{} and {} both use slot {} of block {}, and {}; give each its own block",
                   furthest->owner->name(), use.owner->name(), use.first_slot, use.block,
                   use.writes && furthest->writes ? "both write to it"
                                                  : "one writes over an encoder's keys");
    }
    if (!overlaps || use.end_slot > furthest->end_slot) furthest = &use;
  }
}

bool RopeLedger::is_short(const Chunk& chunk, const Unpadded& input) const {
  return std::max(chunk.sequence_length, chunk.position + input.count()) <= model_.short_context;
}

void RopeLedger::add_step(std::span<const Chunk> chunks, std::span<const Unpadded> inputs) {
  if (model_.short_context == 0) return;
  const int size = model_.block_size;
  std::map<BlockId, bool> written;
  for (size_t index = 0; index < chunks.size(); ++index) {
    const Chunk& chunk = chunks[index];
    const int count = inputs[index].count();
    for (int at = ceil_div(chunk.position, size); count > 0 && at * size < chunk.position + count;
         ++at) {
      written[chunk.blocks[at]] = is_short(chunk, inputs[index]);
    }
  }
  for (size_t index = 0; index < chunks.size(); ++index) {
    const Chunk& chunk = chunks[index];
    if (inputs[index].count() == 0) continue;
    const int first = CacheGroup{.window = model_.sliding_window}.first_seen(chunk.position);
    for (int at = first / size; at * size < chunk.position; ++at) {
      const std::map<BlockId, bool>& known = written.contains(chunk.blocks[at]) ? written : short_;
      const auto found = known.find(chunk.blocks[at]);
      if (found == known.end() || found->second == is_short(chunk, inputs[index])) continue;
      reject_field(
          "sequence_length",
          "{} reads keys that were computed for a sequence of {} {} tokens, and this "
          "model's keys differ past that; compute it again from position 0, with its whole "
          "length in each chunk's sequence_length",
          inputs[index].name(), found->second ? "at most" : "over", model_.short_context);
    }
  }
  for (const auto& [block, kind] : written) short_[block] = kind;
}

void RopeLedger::add_copy(const BlockPair& copy) {
  short_.erase(copy.to);
  if (short_.contains(copy.from)) short_[copy.to] = short_[copy.from];
}

void check_copies(std::span<const BlockPair> copies, const ModelInfo& model) {
  std::unordered_set<BlockId> taken;
  for (const BlockPair& copy : copies) {
    if (std::min(copy.from, copy.to) < 0 || std::max(copy.from, copy.to) >= model.num_blocks) {
      reject_field("copies", "a copy goes from block {} to {}, but the pool's ids run from 0 to {}",
                   copy.from, copy.to, model.num_blocks - 1);
    }
    taken.insert(copy.from);
  }
  for (const BlockPair& copy : copies) {
    if (!taken.insert(copy.to).second) {
      reject_field("copies",
                   "block {} is written twice, or both read and written; copy in two calls",
                   copy.to);
    }
  }
}

}  // namespace lockstep
