#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "runtime/scheduling/step_plan.h"
#include "runtime/scheduling/task.h"
#include "runtime/scheduling/token_mask.h"

namespace lockstep {

/// A `SampleRow::noise` that depends on these three alone, so no batch or retry can change it.
uint64_t draw_noise(uint64_t seed, int choice, int position);

/// A choice's draw at a position: its noise, temperature, filters and penalties.
SampleRow draw_at(const Task& task, int choice, int position);

/// Turns one choice's settings and history into the sampler's arguments.
class SamplerState {
 public:
  SamplerState(const Task& task, int choice);

  void add_generated(TokenId token);
  /// Takes the next draft for generated. It is for a copy, which then gives the row after that.
  void add_draft(TokenId token);
  /// With a grammar, as `TokenMask::offer`.
  void offer_drafts(std::span<const TokenId> drafts, int forced) { mask_->offer(drafts, forced); }
  /// What came of those, once the mask is ready.
  std::span<const TokenId> allowed_drafts() const {
    return mask_->ready() ? mask_->drafts() : std::span<const TokenId>();
  }
  /// Has the grammar's next mask computed, if it is not yet under way: by `runner`, or else here.
  /// Returns whether `row` may be called.
  bool prepare_mask(const MaskRunner& runner);
  /// How to choose the token at `position`, which follows `tokens` and any pending one. Appends to
  /// the plan's adjustments and masks. If the task reads its history, no token may be pending.
  SampleRow row(std::span<const TokenId> tokens, int position, int pending, StepPlan& plan);
  std::span<const TokenAdjustment> adjustments() const { return adjustments_; }
  /// Whether the latest row allowed no token because the grammar had reached its end.
  bool exhausted() const { return exhausted_; }

 private:
  bool penalised() const;
  TokenAdjustment& adjustment(TokenId token);
  void note_request();
  std::span<const uint32_t> add_mask(bool may_end, StepPlan& plan);
  /// The token that leaves no choice at `position`, or -1.
  TokenId forced_token(int position, std::span<const uint32_t> mask) const;

  const Task& task_;
  int choice_;
  bool noted_request_ = false;
  std::vector<TokenAdjustment> adjustments_;  ///< Sorted by token.
  std::shared_ptr<TokenMask> mask_;           ///< With a grammar.
  std::vector<uint32_t> allowed_;             ///< The mask of `allowed_token_ids`.
  std::optional<ThinkingBudget> thinking_budget_;
  int drafted_ = 0;
  bool next_is_forced_;
  bool exhausted_ = false;
};

}  // namespace lockstep
