#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "monitoring/metrics.h"
#include "runtime/scheduling/block_tables.h"
#include "runtime/scheduling/step_plan.h"

namespace lockstep {

struct SchedulerConfig {
  int num_blocks = 0;
  int block_size = 0;
  int max_sequences = 0;  ///< In one step; at most `max_tokens`.
  int max_tokens = 0;     ///< In one step.
  int window = 0;         ///< If every layer has a sliding window, the widest.
  bool prefix_caching = true;
  PrefixIndex::Hash hash = nullptr;
};

/// What a committed step gave one choice.
struct Progress {
  RequestId request = 0;
  int choice = 0;
  std::optional<TokenId> token;
  std::optional<PositionLogprobs> logprobs;
  std::vector<PositionLogprobs> prompt_logprobs;  ///< For this step's part of the prompt.
  int cached_tokens = 0;
  /// `stop` with no token means that a grammar has reached its end. `error` means that the logits
  /// were not finite, or that no token was allowed.
  FinishReason finish_reason = FinishReason::none;
};

/// Decides what each step computes. It is pure: no thread, clock, device or I/O.
///
/// At most two steps may be in flight, and they are committed in order.
class Scheduler {
 public:
  explicit Scheduler(const SchedulerConfig& config);

  /// The task must fit the pool when it is alone.
  void add(const std::shared_ptr<const Task>& task);
  /// Ends a choice, or all choices. Nothing more is reported for them.
  void finish(RequestId request, int choice);
  void finish(RequestId request);

  bool has_work() const { return !sequences_.empty(); }
  /// The next step, valid until the next call. Null if nothing can run before a commit.
  const StepPlan* plan();
  /// The requests for which that step is the first.
  std::span<const RequestId> started() const { return started_; }
  /// Takes in the oldest step in flight. The result lasts until the next commit.
  std::span<Progress> commit(const StepResult& result);

  SchedulerFigures figures() const;
  int cached_tokens(const Task& task) const { return tables_.cached_tokens(task); }
  /// From now on, appends what the prefix cache gains and loses.
  void report_to(std::vector<CacheEvent>* events) { tables_.report_to(events); }

 private:
  /// One sequence's part of a step.
  struct Chunk {
    Sequence* sequence = nullptr;
    int count = 0;
    int end = 0;  ///< The position after its last token.
    int first_sample = 0;
    int first_top = 0;
    int scored = 0;  ///< How many samples score the prompt. One more may choose a token.
    bool samples = false;
    bool encodes = false;
  };
  struct Step {
    std::vector<Chunk> chunks;
    std::vector<BlockCopy> copies;
  };
  struct ByOrder {
    bool operator()(const Sequence* a, const Sequence* b) const { return a->order() < b->order(); }
  };

  bool awaits_constrained_token() const;
  void start_waiting(Sequence& sequence);
  bool stop_waiting(Sequence& sequence);
  bool continue_running(Step& step, int& budget);
  bool make_room(Sequence& sequence, Step& step);
  void admit_waiting(Step& step, int budget);
  void write_tokens(Chunk& chunk);
  void write_encoder(const Chunk& chunk);
  void write_samples(Chunk& chunk);

  void commit(const Chunk& chunk, const StepResult& result);
  void start_over(const Chunk& chunk);
  void fork(const Sequence& parent);
  void start_running(Sequence& sequence);
  void finish(Sequence& sequence);
  void retire_if_idle(Sequence& sequence);

  SchedulerConfig config_;
  BlockTables tables_;
  std::map<std::pair<RequestId, int>, Sequence> sequences_;
  std::set<Sequence*, ByOrder> waiting_;
  std::vector<Sequence*> running_;  ///< In order. Forks can take it past `max_sequences`.
  std::deque<Step> in_flight_;

  StepPlan plan_;
  std::vector<RequestId> started_;
  std::vector<Progress> progress_;
  SchedulerFigures totals_;
};

}  // namespace lockstep
