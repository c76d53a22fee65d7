#include "kernels/cpu/key_choice.h"

#include <algorithm>
#include <array>
#include <bit>

#include "core/fail.h"
#include "kernels/cpu/attention_plan.h"

namespace lockstep::cpu {
namespace {

/// An unsigned number that orders as the score does. Both zeros have the same, and NaN has some.
uint32_t order_key(float score) {
  const auto bits = std::bit_cast<uint32_t>(score + 0.0F);
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
}

/// The best scores are those above `key`, and `ties` of those equal to it.
struct Cut {
  uint32_t key = 0;
  int ties = 0;
};

/// A byte at a time, so that it needs no memory.
Cut find_cut(std::span<const float> scores, int count) {
  Cut cut{.ties = count};
  uint32_t known = 0;
  for (int shift = 24; shift >= 0; shift -= 8) {
    std::array<int, 256> counts{};
    for (const float score : scores) {
      const uint32_t key = order_key(score);
      counts[key >> shift & 0xff] += (key & known) == cut.key;
    }
    uint32_t digit = 0xff;
    for (; counts[digit] < cut.ties; --digit) cut.ties -= counts[digit];
    cut.key |= digit << shift;
    known |= 0xffU << shift;
  }
  return cut;
}

}  // namespace

void KeyChoice::start(const ChooseKeysArgs& args) {
  if (args.score_room < args.batch.max_key_len) {
    fail("the indexer has room for {} scores, not {}", args.score_room, args.batch.max_key_len);
  }
  args_ = &args;
  sequence_ = query_ = 0;
  for (int row = 0; row < args.queries.count; ++row) args.spans[row] = {.first_row = row};
}

bool KeyChoice::next_turn() {
  turn_.clear();
  most_scored_ = 0;
  int64_t used = 0;
  for (; sequence_ < args_->batch.count; ++sequence_, query_ = 0) {
    const SequenceSpan& span = args_->batch.sequences[sequence_];
    for (; query_ < span.query_len; ++query_) {
      const int keys = position_of(span, query_) + 1;
      const int scored = keys > args_->limit ? keys : 0;
      if (used + scored > args_->score_room) return true;
      turn_.push_back({span.first_row + query_, sequence_, keys, scored, args_->scores + used});
      used += scored;
      most_scored_ = std::max(most_scored_, scored);
    }
  }
  return !turn_.empty();
}

void write_choice(const ChooseKeysArgs& args, const TokenPlace& token) {
  const SequenceSpan& span = args.batch.sequences[token.sequence];
  const int32_t* table = args.batch.block_tables + span.table_offset;
  const int block_size = args.cache.block_size;
  const int first = token.row * args.limit;
  args.spans[token.row] = {.first_row = token.row,
                           .query_len = 1,
                           .key_len = std::min(token.keys, args.limit),
                           .table_offset = first};
  const std::span<const float> scores(token.scores, token.scored);
  Cut cut = scores.empty() ? Cut() : find_cut(scores, args.limit);
  int32_t* next = args.slots + first;
  for (int key = 0; key < token.keys; ++key) {
    if (!scores.empty()) {
      const uint32_t own = order_key(scores[key]);
      if (own < cut.key || (own == cut.key && cut.ties-- <= 0)) continue;
    }
    const int slot = span.first_slot + key;
    *next++ = table[slot / block_size] * block_size + slot % block_size;
  }
}

}  // namespace lockstep::cpu
