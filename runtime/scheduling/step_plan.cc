#include "runtime/scheduling/step_plan.h"

#include <algorithm>
#include <cstring>

#include "core/arithmetic.h"

namespace lockstep {
namespace {

template <typename Plan, typename Visitor>
void for_each_sent(Plan& plan, Visitor visit) {
  visit(plan.tokens);
  visit(plan.sequences);
  visit(plan.short_rope);
  visit(plan.block_tables);
  visit(plan.copies);
  visit(plan.logit_rows);
  visit(plan.encoder_tokens);
  visit(plan.encoder_sequences);
  visit(plan.cross_sequences);
}

template <typename T>
void append(std::vector<T>& to, std::span<const T> values) {
  to.insert(to.end(), values.begin(), values.end());
}

int32_t add_table(std::vector<int32_t>& tables, std::span<const BlockId> blocks, int length,
                  int block_size) {
  const auto offset = static_cast<int32_t>(tables.size());
  append(tables, blocks.first(ceil_div(length, block_size)));
  return offset;
}

SequenceSpan add_span(const ChunkInput& input, std::vector<int32_t>& tokens,
                      std::vector<int32_t>& tables, int block_size) {
  const auto count = static_cast<int32_t>(input.tokens.size());
  const int32_t end = input.position + count;
  const SequenceSpan span{.first_row = static_cast<int32_t>(tokens.size()),
                          .query_len = count,
                          .key_len = end,
                          .table_offset = add_table(tables, input.blocks, end, block_size)};
  // No query looks at a block that has left the window, so any valid number can stand for it.
  const auto table = std::span(tables).subspan(span.table_offset);
  std::ranges::replace(table.first(std::min<size_t>(input.dropped_blocks, table.size())), kNoBlock,
                       0);
  append(tokens, input.tokens);
  return span;
}

}  // namespace

int StepPlan::add_chunk(const ChunkInput& chunk, int block_size) {
  if (chunk.short_rope) short_rope.push_back(static_cast<int32_t>(sequences.size()));
  sequences.push_back(add_span(chunk, tokens, block_tables, block_size));
  append(embeddings, chunk.embeddings);
  return sequences.back().first_row;
}

void StepPlan::add_cross(std::span<const BlockId> blocks, int encoder_length, int block_size) {
  SequenceSpan span = sequences.back();
  span.key_len = encoder_length;
  span.table_offset = add_table(block_tables, blocks, encoder_length, block_size);
  cross_sequences.push_back(span);
}

void StepPlan::add_encoder(const ChunkInput& input, int block_size) {
  encoder_sequences.push_back(add_span(input, encoder_tokens, block_tables, block_size));
  append(encoder_embeddings, input.embeddings);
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
