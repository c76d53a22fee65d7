#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "monitoring/metrics.h"
#include "runtime/scheduling/proposer.h"
#include "runtime/scheduling/step_budget.h"
#include "runtime/scheduling/step_plan.h"

namespace lockstep {

/// What a committed step gave one choice. With drafts, there is one for each token.
struct Progress {
  RequestId request = 0;
  int choice = 0;
  std::optional<TokenId> token;
  std::optional<PositionLogprobs> logprobs;
  std::vector<PositionLogprobs> prompt_logprobs;  ///< For this step's part of the prompt.
  int cached_tokens = 0;
  /// `stop` with no token means that a grammar has reached its end. `error` means that the logits
  /// were not finite, or that no token was allowed, unless memory ran out.
  FinishReason finish_reason = FinishReason::none;
  bool out_of_memory = false;
  int preemptions = 0;  ///< Of this choice, so far.
  /// As in `Sequence`.
  std::shared_ptr<const std::vector<uint16_t>> routes;
  int later_tokens = 0;  ///< How many more the same step gave it.
};

/// Decides what each step computes. It is pure: no thread, clock, device or I/O.
///
/// At most two steps may be in flight, or one for each stage, and they are committed in order.
class Scheduler {
 public:
  explicit Scheduler(const SchedulerConfig& config);

  /// The task must fit the pool when it is alone.
  void add(const std::shared_ptr<const Task>& task);
  /// Ends a choice, or all choices. Nothing more is reported for them.
  void finish(RequestId request, int choice);
  void finish(RequestId request);
  /// A paused request has no seat, and is the first to lose its blocks.
  void set_paused(RequestId request, bool paused);
  /// These two need no step in flight. The first takes every sequence's blocks.
  void preempt_all();
  void reset_prefix_cache() { tables_.forget_all(); }

  /// False if all that is left is paused.
  bool has_work() const { return !in_flight_.empty() || !queue_.seated().empty() || queue_.next(); }
  /// The next step, valid until the next call. Null if nothing can run before a commit or a mask.
  const StepPlan* plan();
  /// Whether the latest plan said `samples_later`, and has not been settled.
  bool owes_samples() const { return plan_.samples_later; }
  /// Completes that plan, once the step before it is committed. A sequence whose mask is late
  /// samples nothing there, and computes its token again later.
  const StepPlan& settle_samples();
  /// The requests that the latest call admitted for the first time.
  std::span<const RequestId> started() const { return started_; }
  /// Takes in the oldest step in flight. The result lasts until the next commit.
  std::span<Progress> commit(const StepResult& result);
  /// Where a model drafts, these go to the `Proposer` after each commit, and `take_drafts` follows
  /// before the next plan.
  std::span<DraftRequest> draft_requests() { return draft_requests_; }
  void take_drafts();

  SchedulerFigures figures() const;
  int cached_tokens(const Task& task) const { return tables_.cached_tokens(task); }
  /// From now on, appends what the prefix cache gains and loses.
  void report_to(std::vector<CacheEvent>* events) { tables_.report_to(events); }
  void watch_blocks(const BlockWatcher& watcher) { tables_.watch(watcher); }
  /// Between steps, for blocks that come from elsewhere or go there.
  BlockTables& tables() { return tables_; }

 private:
  /// One sequence's part of a step.
  struct Chunk {
    Sequence* sequence = nullptr;
    int count = 0;
    int end = 0;     ///< The position after its last token.
    int drafts = 0;  ///< They follow those tokens, each with one more sample.
    int first_row = 0;
    int first_sample = 0;
    int first_top = 0;
    int scored = 0;  ///< How many samples score the prompt. One more may choose a token.
    bool samples = false;
    bool awaits_token = false;  ///< Its sample cannot be written before the last one is known.
    bool encodes = false;
    BlockTable source;  ///< The recurrent state that it starts from, if it leaves that as it is.
  };
  struct Step {
    std::vector<Chunk> chunks;
    std::vector<BlockCopy> copies;
  };
  /// What is left of a chunk's commit, while a proposer drafts.
  struct Drafting {
    Sequence* sequence = nullptr;
    int computed = 0;
    bool sampled = false;
  };

  bool awaits_mask_with_state() const;
  bool awaits_tokens_for_drafts() const;
  /// How many sequences share a step.
  int load() const;
  void note_admission(Sequence& sequence);
  void write_tokens(Chunk& chunk);
  void write_encoder(Chunk& chunk);
  void write_samples(Chunk& chunk);
  void write_draft_samples(const Chunk& chunk);
  static void take_back(Chunk& chunk);

  void commit(const Chunk& chunk, const StepResult& result);
  /// How many of its drafts are what was sampled in their place.
  static int count_accepted(const Chunk& chunk, const StepResult& result);
  void add_tokens(const Chunk& chunk, const StepResult& result, int count, Progress& progress);
  void ask_for_drafts(const Chunk& chunk, int accepted, bool wanted);
  void move_on(Sequence& sequence, int computed, bool sampled);
  void start_over(const Chunk& chunk);
  void fork(const Sequence& parent, const BlockTable& state);
  void compute_again(Sequence& sequence);
  void finish(Sequence& sequence);
  void retire_if_idle(Sequence& sequence);

  SchedulerConfig config_;
  BlockTables tables_;
  Speculation speculation_;
  std::map<std::pair<RequestId, int>, Sequence> sequences_;
  RequestQueue queue_;
  std::deque<Step> in_flight_;

  StepPlan plan_;
  std::vector<RequestId> started_;
  std::vector<Progress> progress_;
  std::vector<DraftRequest> draft_requests_;
  std::vector<Drafting> drafting_;  ///< One for each of those.
  SchedulerFigures totals_;
};

}  // namespace lockstep
