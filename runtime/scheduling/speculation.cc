#include "runtime/scheduling/speculation.h"

#include <algorithm>
#include <utility>

#include "runtime/scheduling/text_lookup.h"

namespace lockstep {
namespace {

/// Nothing follows an end token, so there is no need to compute it.
void cut(std::vector<TokenId>& drafts, const Task& task) {
  const auto ends = [&](TokenId token) {
    return token < 0 || token >= task.vocab_size || task.ends_with(token);
  };
  drafts.erase(std::ranges::find_if(drafts, ends), drafts.end());
}

}  // namespace

int Speculation::room(const Sequence& sequence) const {
  const Task& task = *sequence.task;
  const auto length = static_cast<int>(sequence.tokens.size());
  int most = sequence.speculates ? config_.max_drafts : 0;
  most = std::min(most, task.max_tokens - sequence.generated() - 1);
  // With `longrope`, a sequence that passes this length is computed again.
  if (task.short_context > 0 && !sequence.long_rope) {
    most = std::min(most, task.short_context - length);
  }
  return std::max(0, tables_.states().before_answer_stop(length, most));
}

// What one sequence's drafts add to it delays all the others.
DraftPrice Speculation::price(int load, double round) const {
  if (!config_.adaptive) return {};
  const double step = 1 + costs_.row * (load - 1);
  return {.each = costs_.row * load / step + round,
          .any = costs_.step * load,
          .few = costs_.streamed_rows / load - 1,
          .many = load <= costs_.streamed_rows ? costs_.staging / step : 0};
}

void Speculation::look_up(Sequence& sequence, int load) const {
  const Task& task = *sequence.task;
  const int most = room(sequence);
  if (most == 0) return;
  // One more than can be verified, since the step's last token scores a guess too.
  Continuation found = lockstep::look_up(sequence.tokens, task.encoder_input, config_, most + 1);
  if (found.matched > 0) {
    cut(found.tokens, task);
    const int usable = std::min(most, static_cast<int>(found.tokens.size()));
    const int drafts = sequence.drafter.worth(found.matched, usable, price(load, 0));
    sequence.drafter.guess(std::move(found.tokens), found.matched, drafts);
  }
  offer(sequence, load);
}

int Speculation::reserve(Sequence& sequence, int load) const {
  const int wanted =
      sequence.drafter.worth(Drafter::kModel, room(sequence), price(load, costs_.round));
  if (wanted == 0) return 0;
  const int behind = sequence.behind();
  const int positions = tables_.host_tier()
                            ? std::min(behind + wanted, tables_.room_ahead(sequence))
                            : behind + wanted;
  return std::max(0, tables_.extend(sequence, positions) - behind);
}

void Speculation::reserve_early(Sequence& sequence, int drafts) const {
  const int most = config_.runs_model() ? room(sequence) : 0;
  if (most > 0) tables_.extend(sequence, drafts + 1 + most);
}

void Speculation::take(Sequence& sequence, std::vector<TokenId> drafts, int load) const {
  cut(drafts, *sequence.task);
  const int count = std::min(room(sequence), static_cast<int>(drafts.size()));
  sequence.drafter.guess(std::move(drafts), Drafter::kModel, count);
  offer(sequence, load);
}

/// A grammar checks the drafts, and adds the tokens that it forces.
void Speculation::offer(Sequence& sequence, int load) const {
  if (!sequence.task->grammar) return;
  const int forced = sequence.drafter.worth(Drafter::kGrammar, room(sequence), price(load, 0));
  sequence.sampler.offer_drafts(sequence.drafter.drafts(), forced);
}

}  // namespace lockstep
