#pragma once

#include <cstdint>
#include <vector>

#include "runtime/scheduling/block_tables.h"
#include "runtime/scheduling/request_queue.h"
#include "runtime/scheduling/speculation.h"

namespace lockstep {

struct SchedulerConfig {
  int num_blocks = 0;  ///< For each decoder group.
  CacheLayout cache;
  int max_sequences = 0;  ///< In one step; at most `max_tokens`.
  int max_tokens = 0;     ///< In one step.
  bool prefix_caching = true;
  PrefixIndex::Hash hash = nullptr;
  bool by_priority = false;  ///< A lower priority also displaces running sequences.
  /// Attending to so many keys costs a token as much as all the rest. With 0, a token costs the
  /// same at any position.
  double keys_per_token = 0;
  MaskRunner run_mask;  ///< Without it, masks are computed while planning.
  /// With several, as many steps are in flight, and none takes a token that another is sampling.
  int stages = 1;
  int max_loras = 0;    ///< The most adapters in one step.
  int host_blocks = 0;  ///< How many evicted blocks of the pool the ranks' host memory holds.
  SpeculativeConfig speculation;
  DraftCosts draft_costs;
};

/// Shares out one step's seats, blocks and tokens. Afterwards each seated sequence has its tokens
/// in `scheduled`, and its drafts in `scheduled_drafts`.
class StepBudget {
 public:
  StepBudget(const SchedulerConfig& config, RequestQueue& queue, BlockTables& tables);

  void share_out();

  std::vector<BlockCopy> copies;
  std::vector<Sequence*> admitted;  ///< Each was given its block tables.
  int preemptions = 0;

 private:
  enum class Outcome {
    seated,
    not_now,  ///< It lacks a seat or tokens, or its blocks are about to be freed.
    no_blocks,
  };

  /// How many of its tokens could be computed now.
  int ready(Sequence& sequence) const;
  /// Whether it is in its answer. With a recurrent state, its accepted drafts are still to compute.
  bool decodes(const Sequence& sequence) const;
  /// The first seated sequence that wants more tokens than it has, or null.
  Sequence* first_reader() const;
  bool can_encode(const Sequence& sequence) const;
  /// False if the step has as many adapters as it may, and not this sequence's.
  bool take_lora(const Sequence& sequence);
  /// Gives a seated sequence its first token, if it can use one. False if it has no block for it.
  bool begin(Sequence& sequence);
  /// How much of the budget each of its next tokens takes.
  double cost(const Sequence& sequence) const;
  /// Gives it more, for up to `most` of the budget.
  void grant(Sequence& sequence, int most);
  void serve_shorter_prompts();
  void serve_queue();
  void grant_drafts(Sequence& sequence);

  Outcome admit(Sequence& sequence);
  Outcome find_blocks(Sequence& sequence);
  Sequence& next_victim() const;
  Sequence* lender_for(const Sequence& sequence, int missing) const;
  bool unseat(Sequence& sequence);
  bool preempt(Sequence& sequence);

  const SchedulerConfig& config_;
  RequestQueue& queue_;
  BlockTables& tables_;
  int left_;
  /// How many more sequences may decode. Each stage's step takes its share, so that none is idle.
  int decodes_left_;
  bool encodes_ = false;
  bool short_of_blocks_ = false;
  std::vector<int32_t> loras_;
};

/// Puts a sequence that is out of the queue in line.
void enqueue(Sequence& sequence, RequestQueue& queue, const BlockTables& tables);

}  // namespace lockstep
