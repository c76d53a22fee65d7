#include "runtime/worker/step_inputs.h"

#include <algorithm>
#include <numeric>

namespace lockstep {

StepInputs::StepInputs(Backend& backend, const Settings& settings)
    : max_model_len_(settings.max_model_len),
      buffer_(backend),
      groups_(settings.cache.groups.size()) {
  const size_t sequences = settings.max_sequences;
  const auto stack_bytes = [&](size_t tokens, size_t groups) {
    return 3 * StepBuffer::bytes_for<int32_t>(tokens) +
           groups * (StepBuffer::bytes_for<int64_t>(tokens) +
                     StepBuffer::bytes_for<SequenceSpan>(sequences));
  };
  buffer_.reserve(stack_bytes(settings.max_batched_tokens, groups_.size()) +
                  stack_bytes(settings.max_encoder_tokens, 1) +
                  StepBuffer::bytes_for<int32_t>(settings.max_table_entries()) +
                  StepBuffer::bytes_for<int32_t>(1) + StepBuffer::bytes_for<StateSpan>(sequences) +
                  StepBuffer::bytes_for<BlockCopy>(sequences * groups_.size()) +
                  StepBuffer::bytes_for<int32_t>(sequences) +
                  StepBuffer::bytes_for<int32_t>(settings.max_logit_rows()));
}

// The arrays whose size is the padded one come first, and then the block tables, so that a replay
// finds them all where they were.
StagedPlan StepInputs::stage(const StepPlan& plan, uint64_t step, int padded_size) {
  buffer_.begin(step);
  StagedPlan staged{.decoder = add_tokens(plan.tokens, plan.sequences[0], padded_size)};
  StackInput& decoder = staged.decoder;
  decoder.angle_rows = add_angle_rows(plan, decoder.count);
  decoder.groups = groups_;
  for (size_t group = 0; group < groups_.size(); ++group) {
    groups_[group].batch = add_batch(plan.sequences[group], padded_size);
    if (plan.cache.groups[group].cross) continue;
    groups_[group].slots = add_slots(plan, plan.sequences[group], decoder.count);
  }
  if (plan.cache.state_blocks > 0) decoder.states = add_states(plan.states, padded_size);
  const bool pads_rows = std::ssize(plan.logit_rows) <= padded_size;
  staged.logit_rows = buffer_.add_padded<int32_t>(
      pads_rows ? std::span(plan.logit_rows) : std::span<const int32_t>(), padded_size);
  const int32_t* tables = buffer_.add_copy(plan.block_tables);
  for (GroupInput& group : groups_) group.batch.block_tables = tables;
  decoder.states.block_tables = tables;

  if (!plan.encoder_tokens.empty()) staged.encoder = add_encoder(plan);
  staged.copies = buffer_.add_copy(plan.copies);
  if (!pads_rows) staged.logit_rows = buffer_.add_copy(plan.logit_rows);
  buffer_.upload();
  return staged;
}

StackInput StepInputs::add_tokens(std::span<const int32_t> ids,
                                  std::span<const SequenceSpan> sequences, int padded_size) {
  const int count = std::max(padded_size, static_cast<int>(ids.size()));
  const auto tokens = buffer_.add<int32_t>(count);
  const auto positions = buffer_.add<int32_t>(count);
  std::ranges::copy(ids, tokens.host.begin());
  for (int row = static_cast<int>(ids.size()); row < count; ++row)
    tokens.host[row] = positions.host[row] = 0;
  for (const SequenceSpan& sequence : sequences) {
    const auto own = positions.host.subspan(sequence.first_row, sequence.query_len);
    std::iota(own.begin(), own.end(), sequence.key_len - sequence.query_len);
  }
  return {.count = count, .tokens = tokens.device, .positions = positions.device};
}

const int64_t* StepInputs::add_slots(const StepPlan& plan, std::span<const SequenceSpan> sequences,
                                     int count) {
  const auto slots = buffer_.add<int64_t>(count);
  std::ranges::fill(slots.host, -1);
  const int64_t block_size = plan.cache.block_size;
  for (const SequenceSpan& sequence : sequences) {
    for (int i = 0; i < sequence.query_len; ++i) {
      const int position = sequence.key_len - sequence.query_len + i;
      const int32_t block = plan.block_tables[sequence.table_offset + position / block_size];
      slots.host[sequence.first_row + i] = block * block_size + position % block_size;
    }
  }
  return slots.device;
}

const int32_t* StepInputs::add_angle_rows(const StepPlan& plan, int count) {
  const auto rows = buffer_.add<int32_t>(count);
  std::iota(rows.host.begin(), rows.host.end(), 0);
  for (const int32_t index : plan.short_rope) {
    const SequenceSpan& sequence = plan.sequences[0][index];
    for (int32_t& row : rows.host.subspan(sequence.first_row, sequence.query_len)) row += count;
  }
  return rows.device;
}

SequenceBatch StepInputs::add_batch(std::span<const SequenceSpan> sequences, int padded_size) {
  const auto given = static_cast<int>(sequences.size());
  const auto spans = buffer_.add<SequenceSpan>(std::max(padded_size, given));
  std::ranges::copy(sequences, spans.host.begin());
  for (int row = given; row < padded_size; ++row) spans.host[row] = {.first_row = row};

  SequenceBatch batch{.sequences = spans.device,
                      .count = static_cast<int>(spans.host.size()),
                      .max_key_len = padded_size > 0 ? max_model_len_ : 0};
  for (const SequenceSpan& span : spans.host) {
    batch.total_queries += std::max(span.query_len, 1);
    batch.max_query_len = std::max(batch.max_query_len, span.query_len);
    batch.max_key_len = std::max(batch.max_key_len, span.key_len);
    batch.decode_count += batch.max_query_len <= 1;
  }
  return batch;
}

StateBatch StepInputs::add_states(std::span<const StateSpan> states, int padded_size) {
  StateBatch batch{.spans = buffer_.add_padded(states, padded_size),
                   .count = std::max(padded_size, static_cast<int>(states.size()))};
  for (const StateSpan& span : states) batch.longest = std::max(batch.longest, span.count);
  return batch;
}

StackInput StepInputs::add_encoder(const StepPlan& plan) {
  StackInput input = add_tokens(plan.encoder_tokens, plan.encoder_sequences, 0);
  input.groups = {&encoder_group_, 1};
  encoder_group_.slots = add_slots(plan, plan.encoder_sequences, input.count);
  // It attends to its own rows, which are one block.
  encoder_spans_ = plan.encoder_sequences;
  for (SequenceSpan& span : encoder_spans_) {
    span.first_slot = span.first_row;
    span.table_offset = 0;
  }
  encoder_group_.batch = add_batch(encoder_spans_, 0);
  const auto table = buffer_.add<int32_t>(1);
  table.host[0] = 0;
  encoder_group_.batch.block_tables = table.device;
  return input;
}

}  // namespace lockstep
