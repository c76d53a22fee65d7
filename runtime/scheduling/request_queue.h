#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "runtime/scheduling/sequence.h"

namespace lockstep {

/// Who has a seat in the steps, and who gets the next. The requests that were submitted together,
/// and their choices, are a group; each group's first sequence goes before any group's second.
class RequestQueue {
  struct ByArrival {
    bool operator()(const Sequence* a, const Sequence* b) const {
      return std::tuple(a->paused, a->task->priority, a->task->id, a->choice) <
             std::tuple(b->paused, b->task->priority, b->task->id, b->choice);
    }
  };

 public:
  using Line = std::set<Sequence*, ByArrival>;

  /// Unless `by_priority`, a priority only orders those that wait with equal claims.
  RequestQueue(bool by_priority, int seats)
      : by_priority_(by_priority), team_(std::max(seats / 8, 1)) {}

  /// These two take a sequence that is not in the queue. One that is paused is offered no seat.
  void wait(Sequence& sequence);
  void seat(Sequence& sequence);
  /// Takes a sequence out, from wherever it is.
  void leave(Sequence& sequence);

  /// The last has the weakest claim.
  const std::vector<Sequence*>& seated() const { return seated_; }
  /// Those that have blocks and no seat. The paused ones are last.
  const Line& parked() const { return parked_; }
  /// Whose turn it is, or null.
  Sequence* next() const { return before(first_of(by_turn_)); }
  /// The same, were the least work to go first.
  Sequence* shortest() const { return before(first_of(by_work_)); }

  /// Whether `a` may displace `b`. Then `b` may not displace it in turn.
  bool outranks(const Sequence& a, const Sequence& b) const { return claim(a) < claim(b); }
  /// Lower is more urgent. All are equal unless `by_priority`.
  int urgency(const Sequence& sequence) const { return by_priority_ ? sequence.task->priority : 0; }

  /// Of the requests that have no blocks, and are not paused.
  int waiting() const { return static_cast<int>(waiting_.size()); }
  uint64_t waiting_tokens() const { return waiting_tokens_; }

 private:
  struct Group {
    int seats = 0;
    Line line;  ///< Those that could take one.
  };
  /// A claim, what decides among equal claims, and the arrival.
  using Turns = std::map<std::tuple<std::pair<int, int>, int, RequestId>, Sequence*>;

  static Sequence* first_of(const Turns& turns) {
    return turns.empty() ? nullptr : turns.begin()->second;
  }
  std::pair<int, int> claim(const Sequence& sequence) const;
  /// Who should be seated ahead of the first in line, or else that one.
  Sequence* before(Sequence* first) const;
  /// Changes a sequence's group, and moves it to its new place in the turns.
  template <typename Change>
  void change_group(const Sequence& sequence, const Change& change);
  void sort_seated();

  bool by_priority_;
  /// Choices share their prompt's blocks, which pays only while they run together. So a request for
  /// several leaves so many seats to each earlier one, and does not start ahead of those.
  int team_;
  std::map<RequestId, Group> groups_;
  Turns by_turn_;
  Turns by_work_;
  std::vector<Sequence*> seated_;
  Line parked_;
  Line waiting_;
  uint64_t waiting_tokens_ = 0;
};

}  // namespace lockstep
