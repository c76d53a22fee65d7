#include "runtime/scheduling/scheduler.h"

#include <algorithm>
#include <new>
#include <utility>

#include "core/arithmetic.h"
#include "kvcache/host_tier.h"

namespace lockstep {

Scheduler::Scheduler(const SchedulerConfig& config)
    : config_(config),
      tables_(config.cache, config.num_blocks, config.prefix_caching, config.hash),
      speculation_(config.speculation, config.draft_costs, tables_),
      queue_(config.by_priority, config.max_sequences),
      plan_(config.cache) {
  if (config.host_blocks > 0) tables_.offload(config.host_blocks);
}

void Scheduler::add(const std::shared_ptr<const Task>& task) {
  const auto add_choice = [&](int choice, std::span<const TokenId> generated) {
    Sequence& sequence =
        sequences_.try_emplace({task->id, choice}, task, choice, generated).first->second;
    enqueue(sequence, queue_, tables_);
    // Only near its turn, so that a request costs nothing while it waits.
    if (queue_.waiting() <= config_.max_sequences) sequence.sampler.prepare_mask(config_.run_mask);
  };
  if (task->resume.empty()) add_choice(0, {});
  for (const ResumedChoice& resumed : task->resume) add_choice(resumed.choice, resumed.tokens);
}

void Scheduler::set_paused(RequestId request, bool paused) {
  const auto end = sequences_.lower_bound({request + 1, 0});
  for (auto next = sequences_.lower_bound({request, 0}); next != end; ++next) {
    Sequence& sequence = next->second;
    if (sequence.paused == paused) continue;
    queue_.leave(sequence);
    sequence.paused = paused;
    if (!sequence.finished && !sequence.starting_over) enqueue(sequence, queue_, tables_);
  }
}

void Scheduler::preempt_all() {
  for (auto& [key, sequence] : sequences_) {
    if (sequence.admitted) compute_again(sequence);
  }
}

void Scheduler::finish(RequestId request, int choice) {
  const auto found = sequences_.find({request, choice});
  if (found != sequences_.end()) finish(found->second);
}

void Scheduler::finish(RequestId request) {
  auto next = sequences_.lower_bound({request, 0});
  while (next != sequences_.end() && next->first.first == request) finish((next++)->second);
}

void Scheduler::finish(Sequence& sequence) {
  sequence.finished = true;
  queue_.leave(sequence);
  retire_if_idle(sequence);
}

// A step in flight may still write to a finished sequence's blocks.
void Scheduler::retire_if_idle(Sequence& sequence) {
  if (sequence.steps_in_flight > 0) return;
  tables_.release(sequence);
  sequences_.erase({sequence.task->id, sequence.choice});
}

// A recurrent state cannot be rewound, so its token could not be taken back if the mask were late.
bool Scheduler::awaits_mask_with_state() const {
  return config_.stages == 1 && config_.cache.state_blocks > 0 &&
         std::ranges::any_of(queue_.seated(), [](const Sequence* sequence) {
           return sequence->unsampled > 0 && sequence->task->grammar;
         });
}

// Drafts follow a token that is known, and how many are accepted decides the next position.
bool Scheduler::awaits_tokens_for_drafts() const {
  if (config_.stages > 1 || in_flight_.empty()) return false;
  return config_.speculation.runs_model() ||
         std::ranges::any_of(in_flight_.back().chunks, [](const Chunk& chunk) {
           return chunk.samples && !chunk.sequence->drafts().empty();
         });
}

int Scheduler::load() const {
  return std::max(1, ceil_div(static_cast<int>(queue_.seated().size()), config_.stages));
}

const StepPlan* Scheduler::plan() {
  started_.clear();
  if (owes_samples() || awaits_mask_with_state() || awaits_tokens_for_drafts()) return nullptr;
  StepBudget budget(config_, queue_, tables_);
  budget.share_out();
  totals_.preemptions += budget.preemptions;
  for (Sequence* sequence : budget.admitted) note_admission(*sequence);

  Step step{.copies = std::move(budget.copies)};
  step.chunks.reserve(queue_.seated().size());
  for (Sequence* sequence : queue_.seated()) {
    if (const int count = std::exchange(sequence->scheduled, 0)) {
      step.chunks.push_back({.sequence = sequence,
                             .count = count,
                             .drafts = std::exchange(sequence->scheduled_drafts, 0)});
    }
  }
  if (step.chunks.empty()) return nullptr;

  plan_.clear();
  plan_.copies = step.copies;
  for (const bool single : {true, false}) {
    for (Chunk& chunk : step.chunks) {
      if ((chunk.count + chunk.drafts == 1) != single) continue;
      write_tokens(chunk);
      write_encoder(chunk);
      write_samples(chunk);
      write_draft_samples(chunk);
    }
  }
  // Last, since writing a chunk may evict blocks for a snapshot.
  if (HostTier* tier = tables_.host_tier()) {
    for (const Chunk& chunk : step.chunks) {
      if (chunk.samples) speculation_.reserve_early(*chunk.sequence, chunk.drafts);
    }
    plan_.moves = tier->take_moves();
  }
  in_flight_.push_back(std::move(step));
  return &plan_;
}

void Scheduler::note_admission(Sequence& sequence) {
  if (sequence.cached_tokens >= 0) return;
  const Task& task = *sequence.task;
  sequence.cached_tokens = task.encoder_input.empty()
                               ? std::min(sequence.planned, task.prompt_length())
                               : (sequence.encoded ? task.input_length() : 0);
  totals_.prefix_queries += config_.prefix_caching ? task.input_length() : 0;
  totals_.prefix_hits += sequence.cached_tokens;
  totals_.host_hits += std::min(sequence.restored_tokens, sequence.cached_tokens);
  started_.push_back(task.id);
}

void Scheduler::write_tokens(Chunk& chunk) {
  Sequence& sequence = *chunk.sequence;
  const int first = sequence.planned;
  chunk.source = tables_.states().take_source(sequence);
  chunk.end = sequence.planned += chunk.count;
  const Task& task = *sequence.task;
  // A token that is still being sampled comes alone.
  const TokenId pending = -1 - sequence.latest_sample;
  chunk.first_row = plan_.add_chunk(
      {.tokens = first < std::ssize(sequence.tokens)
                     ? std::span<const TokenId>(sequence.tokens).subspan(first, chunk.count)
                     : std::span(&pending, 1),
       .embeddings = task.encoder_input.empty() ? task.embeddings_of(first, chunk.end)
                                                : std::span<const float>(),
       .position = first,
       .tables = sequence.tables,
       .state = sequence.state.table,
       .state_source = chunk.source,
       .encoder_length = static_cast<int>(task.encoder_input.size()),
       .short_rope = task.short_context > 0 && !sequence.long_rope,
       .lora = task.lora_number(),
       .drafts = sequence.drafts().first(chunk.drafts)});
  ++sequence.steps_in_flight;
}

void Scheduler::write_encoder(Chunk& chunk) {
  Sequence& sequence = *chunk.sequence;
  const Task& task = *sequence.task;
  if (task.encoder_input.empty()) return;
  chunk.encodes = !std::exchange(sequence.encoded, true);
  if (!chunk.encodes) return;
  plan_.add_encoder(task.encoder_input, task.embeddings, sequence.tables.back(),
                    task.lora_number());
}

void Scheduler::write_samples(Chunk& chunk) {
  Sequence& sequence = *chunk.sequence;
  const Task& task = *sequence.task;
  chunk.first_sample = static_cast<int>(plan_.samples.size());
  chunk.first_top = plan_.top_count;
  const auto sample_at = [&](int position, const SampleRow& row) {
    return plan_.add_sample(chunk.first_row + chunk.count - (chunk.end - position), row);
  };
  for (int& position = sequence.scored; sequence.scoring() && position < chunk.end; ++position) {
    sample_at(position, {.forced_token = task.prompt[position + 1],
                         .top_count = *task.sampling.prompt_logprobs});
    ++chunk.scored;
  }
  chunk.samples = chunk.end == sequence.length() && task.max_tokens > 0;
  if (!chunk.samples) return;
  const int pending = sequence.unsampled > 0 ? sequence.latest_sample : -1;
  ++sequence.unsampled;
  chunk.awaits_token = pending >= 0 && task.reads_history();
  plan_.samples_later |= chunk.awaits_token;
  sequence.latest_sample =
      sample_at(chunk.end - 1,
                chunk.awaits_token
                    ? SampleRow{.forced_token = 0, .top_count = task.sampling.logprobs.value_or(-1)}
                    : sequence.sampler.row(sequence.tokens, chunk.end, pending, plan_));
}

/// Each is the sample that a later step would have had, were the drafts before it generated.
void Scheduler::write_draft_samples(const Chunk& chunk) {
  if (chunk.drafts == 0) return;
  Sequence& sequence = *chunk.sequence;
  SamplerState sampler = sequence.sampler;
  for (int row = chunk.first_row + chunk.count; row < std::ssize(plan_.tokens); ++row) {
    sequence.tokens.push_back(plan_.tokens[row]);
    sampler.add_draft(plan_.tokens[row]);
    const auto position = static_cast<int>(sequence.tokens.size());
    plan_.add_sample(row, sampler.row(sequence.tokens, position, -1, plan_));
  }
  sequence.tokens.resize(chunk.end);
}

const StepPlan& Scheduler::settle_samples() {
  plan_.samples_later = false;
  for (Chunk& chunk : in_flight_.back().chunks) {
    Sequence& sequence = *chunk.sequence;
    if (!chunk.awaits_token || sequence.finished || sequence.starting_over) continue;
    if (sequence.sampler.prepare_mask(config_.run_mask)) {
      SampleRow& row = plan_.samples[chunk.first_sample];
      row = sequence.sampler.row(sequence.tokens, chunk.end, -1, plan_);
      row.first_top = chunk.first_top;
    } else {
      take_back(chunk);
    }
  }
  return plan_;
}

/// Leaves a chunk of one token as if it had none.
void Scheduler::take_back(Chunk& chunk) {
  Sequence& sequence = *chunk.sequence;
  chunk.end = --sequence.planned;
  chunk.count = 0;
  chunk.samples = false;
  --sequence.unsampled;
}

std::span<Progress> Scheduler::commit(const StepResult& result) {
  progress_.clear();
  const Step step = std::move(in_flight_.front());
  in_flight_.pop_front();
  for (const BlockCopy& copy : step.copies) tables_.release(copy.from);
  for (const Chunk& chunk : step.chunks) {
    --chunk.sequence->steps_in_flight;
    tables_.states().remember(*chunk.sequence, chunk.source, chunk.end - chunk.count);
    // A step that was planned before a stop was known overshoots it.
    if (chunk.sequence->finished) {
      retire_if_idle(*chunk.sequence);
    } else if (chunk.sequence->starting_over) {
      start_over(chunk);
    } else {
      commit(chunk, result);
    }
    tables_.states().release_source(chunk.source, chunk.end - chunk.count);
  }
  return progress_;
}

void Scheduler::commit(const Chunk& chunk, const StepResult& result) {
  Sequence& sequence = *chunk.sequence;
  const Task& task = *sequence.task;
  const auto chosen = result.chosen.subspan(chunk.first_sample, chunk.scored + chunk.samples);
  Progress progress{.request = task.id,
                    .choice = sequence.choice,
                    .cached_tokens = sequence.cached_tokens,
                    .preemptions = sequence.preemptions};
  const bool exhausted = chunk.samples && sequence.sampler.exhausted();
  if (std::ranges::count(chosen.first(chosen.size() - exhausted), kNoToken, &ScoredToken::token) >
      0) {
    if (sequence.trust != Sequence::Trust::proven) tables_.forget(sequence);
    // A draft's NaN spoils the rows before it too.
    if (chunk.drafts > 0) sequence.speculates = false;
    if (sequence.trust == Sequence::Trust::borrowed || chunk.drafts > 0) return start_over(chunk);
    progress.finish_reason = FinishReason::error;
    progress_.push_back(std::move(progress));
    finish(sequence);
    return;
  }

  for (int index = 0; index < chunk.scored; ++index) {
    const int count = *task.sampling.prompt_logprobs;
    progress.prompt_logprobs.push_back(
        result.logprobs(chunk.first_sample + index, chunk.first_top + index * count, count));
  }
  const int accepted = count_accepted(chunk, result);
  if (const size_t width = task.routes) {
    set_routes(sequence, chunk.end - chunk.count,
               result.routes.subspan(chunk.first_row * width, (chunk.count + accepted) * width));
    progress.routes = sequence.routes;
  }
  const bool prompt_done = chunk.end == task.prompt_length() && sequence.generated() == 0;
  if (exhausted) {
    progress.finish_reason = FinishReason::stop;
  } else if (chunk.samples) {
    add_tokens(chunk, result, 1 + accepted, progress);
  } else if (prompt_done) {
    progress.finish_reason = FinishReason::length;
  }
  // A recurrent state has left the drafts out, so the next chunk starts with those accepted.
  const int kept = config_.cache.state_blocks > 0 ? 0 : accepted;
  sequence.planned += kept;
  tables_.remember(sequence, chunk.end + kept);
  if (chunk.encodes) tables_.remember_encoding(sequence);

  const bool finished = progress.finish_reason != FinishReason::none;
  if (finished || !chosen.empty()) progress_.push_back(std::move(progress));
  const bool forks = prompt_done && sequence.choice == 0 && task.resume.empty();
  try {
    if (forks) fork(sequence, chunk.source);
  } catch (const std::bad_alloc&) {
    progress_.push_back(
        {.request = task.id, .finish_reason = FinishReason::error, .out_of_memory = true});
  }
  const bool proposes = config_.speculation.runs_model();
  const bool reserved_early = proposes && tables_.host_tier();
  if (chunk.samples && (chunk.drafts > 0 || proposes) && !reserved_early) tables_.shrink(sequence);
  if (proposes) {
    // A proposer would write into the block that the other choices now share.
    ask_for_drafts(chunk, accepted, chunk.samples && !finished && (!forks || task.sampling.n == 1));
    if (finished) finish(sequence);
    return;
  }
  if (finished) {
    tables_.slide_window(sequence, chunk.end + kept);
    return finish(sequence);
  }
  if (chunk.samples) speculation_.look_up(sequence, load());
  move_on(sequence, chunk.end + kept, chunk.samples);
}

// A row that gave no token is left for the next step, which knows what to make of that.
int Scheduler::count_accepted(const Chunk& chunk, const StepResult& result) {
  const std::span<const TokenId> drafts = chunk.sequence->drafts().first(chunk.drafts);
  const auto chosen = result.chosen.subspan(chunk.first_sample + chunk.scored);
  int count = 0;
  while (count < chunk.drafts && chosen[count].token == drafts[count] &&
         chosen[count + 1].token != kNoToken) {
    ++count;
  }
  return count;
}

/// Reports all but the last, which it leaves in `progress`.
void Scheduler::add_tokens(const Chunk& chunk, const StepResult& result, int count,
                           Progress& progress) {
  Sequence& sequence = *chunk.sequence;
  const Task& task = *sequence.task;
  const int first = chunk.first_sample + chunk.scored;
  const int first_top = chunk.first_top + chunk.scored * task.sampling.prompt_logprobs.value_or(0);
  const auto chosen = result.chosen.subspan(first, count);
  sequence.drafter.learn(chosen, sequence.drafts().first(chunk.drafts));
  totals_.drafts += chunk.drafts > 0;
  totals_.draft_tokens += chunk.drafts;
  totals_.accepted_tokens += count - 1;

  --sequence.unsampled;
  sequence.trust = Sequence::Trust::proven;
  for (int index = 0; index < count; ++index) {
    if (index > 0) progress_.push_back(progress);
    const TokenId token = chosen[index].token;
    sequence.add_generated(token);
    progress.token = token;
    if (const auto& top = task.sampling.logprobs) {
      progress.logprobs = result.logprobs(first + index, first_top + index * *top, *top);
    }
    progress.finish_reason = task.reason_after(token, sequence.generated());
    progress.later_tokens = count - 1 - index;
  }
}

/// The proposer counts as a step in flight, so the sequence keeps its blocks until `take_drafts`.
void Scheduler::ask_for_drafts(const Chunk& chunk, int accepted, bool wanted) {
  Sequence& sequence = *chunk.sequence;
  ++sequence.steps_in_flight;
  draft_requests_.push_back({.sequence = &sequence,
                             .first_row = chunk.first_row,
                             .position = chunk.end - chunk.count,
                             .count = chunk.count + accepted,
                             .wanted = wanted ? speculation_.reserve(sequence, load()) : 0});
  drafting_.push_back({&sequence, chunk.samples ? sequence.planned : chunk.end, chunk.samples});
}

void Scheduler::take_drafts() {
  for (size_t index = 0; index < drafting_.size(); ++index) {
    const auto [sequence, computed, sampled] = drafting_[index];
    --sequence->steps_in_flight;
    if (sequence->finished) {
      tables_.slide_window(*sequence, computed);
      retire_if_idle(*sequence);
      continue;
    }
    if (sampled) speculation_.take(*sequence, std::move(draft_requests_[index].drafts), load());
    move_on(*sequence, computed, sampled);
  }
  drafting_.clear();
  draft_requests_.clear();
}

void Scheduler::move_on(Sequence& sequence, int computed, bool sampled) {
  tables_.slide_window(sequence, computed);
  if (sequence.outgrown() && sequence.steps_in_flight == 0) compute_again(sequence);
  if (sampled) sequence.sampler.prepare_mask(config_.run_mask);
}

void Scheduler::compute_again(Sequence& sequence) {
  queue_.leave(sequence);
  tables_.release(sequence);
  enqueue(sequence, queue_, tables_);
}

/// Takes back a chunk whose failure may be another prompt's doing. Once none is left in flight, the
/// sequence waits to compute all of its tokens itself.
void Scheduler::start_over(const Chunk& chunk) {
  Sequence& sequence = *chunk.sequence;
  queue_.leave(sequence);
  sequence.borrows = false;
  sequence.scored -= chunk.scored;
  sequence.unsampled -= chunk.samples;
  sequence.starting_over = sequence.steps_in_flight > 0;
  if (!sequence.starting_over) compute_again(sequence);
}

/// The other choices begin once the first has computed the prompt.
void Scheduler::fork(const Sequence& parent, const BlockTable& state) {
  const Task& task = *parent.task;
  for (int choice = 1; choice < task.sampling.n; ++choice) {
    if (task.max_tokens == 0) {
      progress_.push_back({.request = task.id,
                           .choice = choice,
                           .cached_tokens = parent.cached_tokens,
                           .finish_reason = FinishReason::length,
                           .routes = parent.routes});
      continue;
    }
    Sequence& child = sequences_.try_emplace({task.id, choice}, parent.task, choice).first->second;
    child.cached_tokens = parent.cached_tokens;
    tables_.share_prompt(parent, state, child);
    child.paused = parent.paused;
    // Those that wait with a stronger claim will take the seat back.
    if (child.admitted && !child.paused && std::ssize(queue_.seated()) < config_.max_sequences) {
      queue_.seat(child);
    } else {
      enqueue(child, queue_, tables_);
    }
    if (choice < config_.max_sequences) child.sampler.prepare_mask(config_.run_mask);
  }
}

SchedulerFigures Scheduler::figures() const {
  const BlockAllocator& allocator = tables_.allocator();
  SchedulerFigures figures = totals_;
  figures.running = static_cast<int>(queue_.seated().size() + queue_.parked().size());
  figures.waiting = queue_.waiting();
  figures.waiting_tokens = queue_.waiting_tokens();
  const int groups = config_.cache.decoder_groups();
  figures.used_blocks =
      ceil_div(std::max(0, allocator.used_blocks() - config_.cache.state_blocks), groups);
  figures.free_blocks =
      std::min(allocator.free_blocks() / groups, config_.num_blocks - figures.used_blocks);
  figures.cached_blocks = config_.num_blocks - figures.used_blocks - figures.free_blocks;
  figures.evictions = ceil_div(allocator.evictions(), groups);
  if (const HostTier* tier = tables_.host_tier()) {
    figures.host_usage = tier->usage();
    figures.offloaded_blocks = tier->stored();
    figures.restored_blocks = tier->loaded();
  }
  return figures;
}

}  // namespace lockstep
