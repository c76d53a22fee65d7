#include "runtime/scheduling/step_budget.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <utility>

#include "core/arithmetic.h"

namespace lockstep {
namespace {

/// In a pipeline, a step takes only a part of the tokens that are left, since a stage waits for the
/// whole of the step before it. It keeps tokens enough to be efficient.
int tokens_for_step(const SchedulerConfig& config, const RequestQueue& queue) {
  if (config.stages == 1) return config.max_tokens;
  auto left = static_cast<int64_t>(queue.waiting_tokens());
  for (const Sequence* sequence : queue.seated()) left += sequence->behind();
  const int64_t part = std::max<int64_t>(left / config.stages / 2, ceil_div(config.max_tokens, 4));
  return static_cast<int>(std::min<int64_t>(part + std::ssize(queue.seated()), config.max_tokens));
}

}  // namespace

void enqueue(Sequence& sequence, RequestQueue& queue, const BlockTables& tables) {
  const Task& task = *sequence.task;
  sequence.work = sequence.admitted ? sequence.behind()
                                    : sequence.length() - tables.cached_tokens(task) +
                                          static_cast<int>(task.encoder_input.size());
  queue.wait(sequence);
}

StepBudget::StepBudget(const SchedulerConfig& config, RequestQueue& queue, BlockTables& tables)
    : config_(config),
      queue_(queue),
      tables_(tables),
      left_(tokens_for_step(config, queue)),
      decodes_left_(
          config.stages > 1
              ? std::max(1, ceil_div(static_cast<int>(queue.seated().size()), config.stages))
              : std::numeric_limits<int>::max()) {}

void StepBudget::share_out() {
  // Each has one token first, so that a long prompt never stalls an answer. By index, since those
  // at the back may lose their seats.
  const std::vector<Sequence*>& seated = queue_.seated();
  for (size_t index = 0; index < seated.size() && begin(*seated[index]);) ++index;
  for (Sequence* sequence : seated) {
    if (decodes(*sequence)) grant(*sequence, left_);
  }

  while (Sequence* next = queue_.next()) {
    const Sequence* reader = config_.by_priority ? first_reader() : nullptr;
    if (!reader || queue_.urgency(*next) >= queue_.urgency(*reader)) break;
    if (admit(*next) != Outcome::seated) break;
  }
  serve_shorter_prompts();
  for (Sequence* sequence : seated) grant(*sequence, left_);
  serve_queue();
  for (Sequence* sequence : seated) grant_drafts(*sequence);
}

bool StepBudget::decodes(const Sequence& sequence) const {
  const int again = config_.cache.state_blocks > 0 ? config_.speculation.max_drafts : 0;
  return sequence.generated() > 0 && sequence.behind() <= 1 + again;
}

int StepBudget::ready(Sequence& sequence) const {
  const Task& task = *sequence.task;
  const int behind = sequence.behind();
  if (behind == 0 || sequence.outgrown()) return 0;
  if (config_.stages > 1 && sequence.unsampled > 0) return 0;
  if (!task.grammar || task.max_tokens == 0) return behind;
  // Its mask comes while the step runs, but for the case in `Scheduler::awaits_mask_with_state`.
  if (sequence.unsampled > 0) return config_.cache.state_blocks > 0 ? 0 : behind;
  return sequence.sampler.prepare_mask(config_.run_mask) ? behind : behind - 1;
}

Sequence* StepBudget::first_reader() const {
  const auto found = std::ranges::find_if(queue_.seated(), [](const Sequence* sequence) {
    return sequence->scheduled > 0 && sequence->behind() > sequence->scheduled;
  });
  return found == queue_.seated().end() ? nullptr : *found;
}

// An encoder's input cannot be chunked, so the first of a step may go over the budget.
bool StepBudget::can_encode(const Sequence& sequence) const {
  return !encodes_ || std::ssize(sequence.task->encoder_input) <= left_;
}

// The strongest claims choose the adapters. Others keep their seats, and so get their turn.
bool StepBudget::take_lora(const Sequence& sequence) {
  const int32_t lora = sequence.task->lora_number();
  if (lora == 0 || std::ranges::count(loras_, lora) > 0) return true;
  if (std::ssize(loras_) >= config_.max_loras) return false;
  loras_.push_back(lora);
  return true;
}

// The first seated sequence can always take all the blocks that it needs, so every request
// finishes.
bool StepBudget::begin(Sequence& sequence) {
  if (!take_lora(sequence)) return true;
  const auto encoded = static_cast<int>(sequence.encoded ? 0 : sequence.task->encoder_input.size());
  if (ready(sequence) == 0 || (encoded > 0 && !can_encode(sequence))) return true;
  if (decodes(sequence) && decodes_left_ == 0) return true;
  while (!tables_.make_writable(sequence, copies)) {
    short_of_blocks_ = true;
    Sequence& victim = next_victim();
    if (&victim == &sequence || !preempt(victim)) return false;
  }
  sequence.scheduled = 1;
  decodes_left_ -= decodes(sequence);
  left_ -= 1 + encoded;
  encodes_ |= encoded > 0;
  return true;
}

/// One that has no seat, if that frees a block or nothing else can, or else the weakest claim.
Sequence& StepBudget::next_victim() const {
  const RequestQueue::Line& parked = queue_.parked();
  const auto found = std::find_if(parked.rbegin(), parked.rend(), [&](const Sequence* sequence) {
    return sequence->paused || tables_.own_blocks(*sequence) > 0 || queue_.seated().size() == 1;
  });
  return found == parked.rend() ? *queue_.seated().back() : **found;
}

// A chunk far into a long prompt would otherwise make a step many times as long as usual, for all
// who share it or wait for it. It may be twice as long, and keeps tokens enough to be efficient.
double StepBudget::cost(const Sequence& sequence) const {
  if (config_.keys_per_token == 0) return 1;
  const int keys = sequence.planned - config_.cache.groups.front().first_seen(sequence.planned - 1);
  return std::clamp((1 + keys / config_.keys_per_token) / 2, 1.0, 16.0);
}

void StepBudget::grant(Sequence& sequence, int most) {
  if (sequence.scheduled == 0 || most <= 0 || sequence.behind() == sequence.scheduled) return;
  const int affordable = sequence.scheduled + static_cast<int>(most / cost(sequence));
  const int count = tables_.extend(sequence, std::min(ready(sequence), affordable));
  const int more = count - std::exchange(sequence.scheduled, count);
  left_ -= count == affordable ? most : static_cast<int>(more * cost(sequence));
}

/// A prompt that would take the whole step leaves half of it to those with at most half as much to
/// go, the shortest first. Prompts that are alike stay in turn, so that the later ones find their
/// common prefix cached, and the earlier ones do not wait for them.
void StepBudget::serve_shorter_prompts() {
  const Sequence* reader = first_reader();
  if (!reader || (reader->behind() - reader->scheduled) * cost(*reader) < left_) return;
  const int longest = reader->behind() / 2;
  const int urgency = queue_.urgency(*reader);
  const int kept = left_ / 2;
  std::vector<Sequence*> shorter;
  for (Sequence* sequence : queue_.seated()) {
    if (sequence->behind() > 1 && sequence->behind() <= longest &&
        queue_.urgency(*sequence) <= urgency) {
      shorter.push_back(sequence);
    }
  }
  std::ranges::sort(shorter, std::ranges::greater(), &Sequence::behind);
  bool admits = true;
  while (left_ > kept) {
    Sequence* next = queue_.shortest();
    admits = admits && next && next->work <= longest && queue_.urgency(*next) <= urgency;
    if (admits && (shorter.empty() || next->work < shorter.back()->behind())) {
      admits = admit(*next) == Outcome::seated;
    } else if (!shorter.empty()) {
      next = shorter.back();
      shorter.pop_back();
    } else {
      return;
    }
    grant(*next, left_ - kept);
  }
}

void StepBudget::serve_queue() {
  Outcome outcome = Outcome::seated;
  while (outcome == Outcome::seated && queue_.next()) {
    Sequence& next = *queue_.next();
    outcome = admit(next);
    grant(next, left_);
  }
  // Nobody may take the blocks that it waits for, but those who have theirs may go on.
  while (outcome == Outcome::no_blocks && !queue_.parked().empty()) {
    Sequence& next = **queue_.parked().begin();
    if (next.paused || admit(next) != Outcome::seated) return;
    grant(next, left_);
  }
}

/// Drafts take only the tokens and blocks that are left.
void StepBudget::grant_drafts(Sequence& sequence) {
  const int count = sequence.scheduled;
  if (count == 0 || count < sequence.behind() || sequence.unsampled > 0) return;
  const int wanted = std::min(static_cast<int>(sequence.drafts().size()), left_);
  if (wanted <= 0) return;
  sequence.scheduled_drafts = tables_.extend(sequence, count + wanted) - count;
  left_ -= sequence.scheduled_drafts;
}

StepBudget::Outcome StepBudget::admit(Sequence& sequence) {
  const std::vector<Sequence*>& seated = queue_.seated();
  const auto full = [&] { return std::ssize(seated) >= config_.max_sequences; };
  // When blocks have run short it is no time to start more, but for a stronger claim.
  const bool displaces = !seated.empty() && queue_.outranks(sequence, *seated.back());
  if ((full() || short_of_blocks_) && !displaces) return Outcome::not_now;
  if (left_ < (full() ? 0 : 1) || !can_encode(sequence)) return Outcome::not_now;
  if (const Outcome found = find_blocks(sequence); found != Outcome::seated) return found;

  queue_.leave(sequence);
  if (full() && !unseat(*seated.back())) {
    enqueue(sequence, queue_, tables_);
    return Outcome::not_now;
  }
  queue_.seat(sequence);
  if (left_ > 0) begin(sequence);
  return Outcome::seated;
}

StepBudget::Outcome StepBudget::find_blocks(Sequence& sequence) {
  if (sequence.admitted) return Outcome::seated;
  while (const int missing = tables_.admit(sequence)) {
    Sequence* lender = lender_for(sequence, missing);
    if (!lender) return Outcome::no_blocks;
    if (!preempt(*lender)) {
      unseat(*lender);  // So that no further step holds its blocks.
      return Outcome::not_now;
    }
  }
  admitted.push_back(&sequence);
  return Outcome::seated;
}

/// A paused sequence, or else the weakest claim, provided that those outranked have blocks enough.
Sequence* StepBudget::lender_for(const Sequence& sequence, int missing) const {
  const RequestQueue::Line& parked = queue_.parked();
  if (!parked.empty() && (*parked.rbegin())->paused) return *parked.rbegin();
  Sequence* weakest = nullptr;
  const auto count = [&](Sequence* other) {
    if (!queue_.outranks(sequence, *other)) return;
    missing -= tables_.own_blocks(*other);
    if (!weakest || !queue_.outranks(*other, *weakest)) weakest = other;
  };
  std::ranges::for_each(queue_.seated(), count);
  std::ranges::for_each(parked, count);
  return missing <= 0 ? weakest : nullptr;
}

/// It keeps its blocks. False if this step copies one for it, which cannot be taken back.
bool StepBudget::unseat(Sequence& sequence) {
  if (sequence.seat < 0) return true;
  if (sequence.scheduled > 0 && tables_.is_copied(sequence, copies)) return false;
  left_ += std::exchange(sequence.scheduled, 0);
  queue_.leave(sequence);
  enqueue(sequence, queue_, tables_);
  return true;
}

/// Takes its blocks, so that it is computed again later. False if a step still uses them.
bool StepBudget::preempt(Sequence& sequence) {
  if (sequence.steps_in_flight > 0 || !unseat(sequence)) return false;
  queue_.leave(sequence);
  tables_.release(sequence);
  enqueue(sequence, queue_, tables_);
  ++preemptions;
  ++sequence.preemptions;
  return true;
}

}  // namespace lockstep
