#include "runtime/scheduling/request_queue.h"

#include <algorithm>

namespace lockstep {
namespace {

uint64_t tokens_of(const Sequence& sequence) {
  return sequence.tokens.size() + sequence.task->encoder_input.size();
}

bool starts_team(const Sequence& sequence) {
  return !sequence.admitted && sequence.task->sampling.n > 1;
}

/// Whether it stands for its request among those that wait.
bool counts_as_waiting(const Sequence& sequence) {
  const std::vector<ResumedChoice>& resume = sequence.task->resume;
  return !sequence.admitted && !sequence.paused &&
         sequence.choice == (resume.empty() ? 0 : resume.front().choice);
}

}  // namespace

std::pair<int, int> RequestQueue::claim(const Sequence& sequence) const {
  if (sequence.seat >= 0) return {urgency(sequence), sequence.seat};
  const auto group = groups_.find(sequence.task->group_id());
  const int seats = group == groups_.end() ? 0 : group->second.seats;
  return {urgency(sequence), starts_team(sequence) ? std::max(seats, team_ - 1) : seats};
}

Sequence* RequestQueue::before(Sequence* first) const {
  if (!first || !starts_team(*first)) return first;
  const auto found = std::ranges::find_if(
      parked_, [&](const Sequence* other) { return !other->paused && !outranks(*first, *other); });
  return found == parked_.end() ? first : *found;
}

template <typename Change>
void RequestQueue::change_group(const Sequence& sequence, const Change& change) {
  const auto entry = groups_.try_emplace(sequence.task->group_id()).first;
  Group& group = entry->second;
  const auto with_turns = [&](const auto& act) {
    if (group.line.empty()) return;
    Sequence* first = *group.line.begin();
    const std::pair claim(urgency(*first), group.seats);
    act(by_turn_, {claim, first->task->priority, entry->first}, first);
    act(by_work_, {claim, first->work, entry->first}, first);
  };
  with_turns([](Turns& turns, const Turns::key_type& key, Sequence*) { turns.erase(key); });
  change(group);
  with_turns([](Turns& turns, const Turns::key_type& key, Sequence* first) { turns[key] = first; });
  if (group.seats == 0 && group.line.empty()) groups_.erase(entry);
}

void RequestQueue::wait(Sequence& sequence) {
  if (sequence.admitted) parked_.insert(&sequence);
  if (counts_as_waiting(sequence)) {
    waiting_.insert(&sequence);
    waiting_tokens_ += tokens_of(sequence);
  }
  if (!sequence.paused) change_group(sequence, [&](Group& group) { group.line.insert(&sequence); });
}

void RequestQueue::seat(Sequence& sequence) {
  seated_.push_back(&sequence);
  change_group(sequence, [&](Group& group) { sequence.seat = group.seats++; });
  sort_seated();
}

void RequestQueue::leave(Sequence& sequence) {
  if (sequence.seat < 0) {
    parked_.erase(&sequence);
    if (waiting_.erase(&sequence) > 0) waiting_tokens_ -= tokens_of(sequence);
    change_group(sequence, [&](Group& group) { group.line.erase(&sequence); });
    return;
  }
  const int seat = std::exchange(sequence.seat, -1);
  std::erase(seated_, &sequence);
  change_group(sequence, [&](Group& group) {
    if (seat == --group.seats) return;
    for (Sequence* other : seated_) {
      other->seat -= other->seat > seat && other->task->group_id() == sequence.task->group_id();
    }
    sort_seated();
  });
}

// By insertion, since few are ever out of place.
void RequestQueue::sort_seated() {
  const auto order = [this](const Sequence* sequence) {
    return std::tuple(urgency(*sequence), sequence->seat, sequence->task->id);
  };
  for (auto next = seated_.begin(); next != seated_.end(); ++next) {
    if (next == seated_.begin() || order(next[-1]) < order(*next)) continue;
    std::rotate(std::ranges::upper_bound(seated_.begin(), next, order(*next), {}, order), next,
                next + 1);
  }
}

}  // namespace lockstep
