#include "runtime/scheduling/step_plan.h"

#include <algorithm>
#include <cstring>

#include "core/arithmetic.h"

namespace lockstep {
namespace {

template <typename Plan, typename Visitor>
void for_each_sent(Plan& plan, Visitor visit) {
  visit(plan.tokens);
  for (auto& spans : plan.sequences) visit(spans);
  visit(plan.states);
  visit(plan.short_rope);
  visit(plan.block_tables);
  visit(plan.copies);
  visit(plan.moves);
  visit(plan.logit_rows);
  visit(plan.hidden_rows);
  visit(plan.encoder_tokens);
  visit(plan.encoder_sequences);
  visit(plan.loras);
  visit(plan.encoder_loras);
}

template <typename T>
void append(std::vector<T>& to, std::span<const T> values) {
  to.insert(to.end(), values.begin(), values.end());
}

/// Appends the blocks that hold positions [first, end), and returns where their table would begin.
/// No query looks at an earlier block, so whatever valid numbers come before can stand for those.
int32_t add_table(StepPlan& plan, std::span<const BlockId> table, int first, int end) {
  const size_t skipped = first / plan.cache.block_size;
  plan.block_tables.resize(std::max(plan.block_tables.size(), skipped));
  const auto offset = static_cast<int32_t>(plan.block_tables.size() - skipped);
  append(plan.block_tables, table.first(ceil_div(end, plan.cache.block_size)).subspan(skipped));
  return offset;
}

int32_t add_state(StepPlan& plan, std::span<const BlockId> table) {
  const auto offset = static_cast<int32_t>(plan.block_tables.size());
  append(plan.block_tables, table);
  return table.empty() ? -1 : offset;
}

}  // namespace

int StepPlan::add_chunk(const ChunkInput& chunk) {
  const auto row = static_cast<int32_t>(tokens.size());
  const auto count = static_cast<int32_t>(chunk.tokens.size() + chunk.drafts.size());
  if (chunk.short_rope) short_rope.push_back(static_cast<int32_t>(sequences[0].size()));
  for (size_t index = 0; index < cache.groups.size(); ++index) {
    const CacheGroup& group = cache.groups[index];
    const int keys = group.cross ? chunk.encoder_length : chunk.position + count;
    sequences[index].push_back({.first_row = row,
                                .query_len = count,
                                .key_len = keys,
                                .table_offset = add_table(*this, chunk.tables[index],
                                                          group.first_seen(chunk.position), keys)});
  }
  if (cache.state_blocks > 0) {
    const int32_t to = add_state(*this, chunk.state);
    const int32_t from = chunk.state_source.empty() ? to : add_state(*this, chunk.state_source);
    states.push_back({row, count, chunk.position > 0 ? from : -1, to,
                      static_cast<int32_t>(chunk.drafts.size())});
  }
  append(tokens, chunk.tokens);
  append(tokens, chunk.drafts);
  loras.push_back(chunk.lora);
  append(embeddings, chunk.embeddings);
  return row;
}

void StepPlan::add_encoder(std::span<const TokenId> input, std::span<const float> embedded,
                           const BlockTable& table, int32_t lora) {
  const auto count = static_cast<int32_t>(input.size());
  encoder_sequences.push_back({.first_row = static_cast<int32_t>(encoder_tokens.size()),
                               .query_len = count,
                               .key_len = count,
                               .table_offset = add_table(*this, table, 0, count)});
  append(encoder_tokens, input);
  encoder_loras.push_back(lora);
  append(encoder_embeddings, embedded);
}

int StepPlan::add_sample(int row, SampleRow sample) {
  sample.first_top = top_count;
  top_count += std::max(sample.top_count, 0);
  logit_rows.push_back(row);
  samples.push_back(sample);
  return static_cast<int>(samples.size()) - 1;
}

void StepPlan::add_logits(int row, float* target) {
  logit_rows.push_back(row);
  logit_targets.push_back(target);
}

void StepPlan::clear() {
  for_each_sent(*this, [](auto& field) { field.clear(); });
  embeddings.clear();
  encoder_embeddings.clear();
  samples.clear();
  adjustments.clear();
  masks.clear();
  top_count = 0;
  samples_later = false;
  logit_targets.clear();
}

void StepPlan::write(std::vector<std::byte>& message) const {
  message.clear();
  for_each_sent(*this, [&](const auto& field) {
    const uint64_t count = field.size();
    append<std::byte>(message, std::as_bytes(std::span(&count, 1)));
    append(message, std::as_bytes(std::span(field)));
  });
}

void StepPlan::read(std::span<const std::byte> message) {
  const auto take = [&](std::span<std::byte> to) {
    std::ranges::copy(message.first(to.size()), to.begin());
    message = message.subspan(to.size());
  };
  for_each_sent(*this, [&](auto& field) {
    uint64_t count = 0;
    take(std::as_writable_bytes(std::span(&count, 1)));
    field.resize(count);
    take(std::as_writable_bytes(std::span(field)));
  });
}

PositionLogprobs StepResult::logprobs(int sample, int first_top, int top_count) const {
  const auto listed = [](const ScoredToken& each) {
    return TokenLogprob{each.token, each.logprob, each.rank};
  };
  PositionLogprobs result{.chosen = listed(chosen[sample])};
  result.top.resize(top_count);
  std::ranges::transform(top.subspan(first_top, top_count), result.top.begin(), listed);
  return result;
}

}  // namespace lockstep
