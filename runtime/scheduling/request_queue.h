#pragma once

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
  explicit RequestQueue(bool by_priority) : by_priority_(by_priority) {}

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
  Sequence* next() const { return first_of(by_turn_); }
  /// The same, were the least work to go first.
  Sequence* shortest() const { return first_of(by_work_); }

  /// Whether `a` may displace `b`. Then `b` may not displace it in turn.
  bool outranks(const Sequence& a, const Sequence& b) const { return claim(a) < claim(b); }
  /// Lower is more urgent. All are equal unless `by_priority`.
  int urgency(const Sequence& sequence) const { return by_priority_ ? sequence.task->priority : 0; }

  /// Of those that have no blocks.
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
  /// Changes a sequence's group, and moves it to its new place in the turns.
  template <typename Change>
  void change_group(const Sequence& sequence, const Change& change);
  void sort_seated();

  bool by_priority_;
  std::map<RequestId, Group> groups_;
  Turns by_turn_;
  Turns by_work_;
  std::vector<Sequence*> seated_;
  Line parked_;
  Line waiting_;
  uint64_t waiting_tokens_ = 0;
};

}  // namespace lockstep
