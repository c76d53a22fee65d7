#pragma once

#include <functional>
#include <span>
#include <vector>

#include "runtime/models/model_spec.h"
#include "runtime/scheduling/proposer.h"
#include "runtime/scheduling/step_plan.h"
#include "runtime/worker/settings.h"

namespace lockstep {

/// Makes the steps of a draft model, or of a multi-token prediction head. The first round gives
/// the drafter what the target has just computed and accepted, and each round draws one draft. The
/// drafter's keys are in the target's blocks, so nothing is kept here from one call to the next.
///
/// A head's position p has the target's hidden state at p, and the token at p + 1.
class ModelProposer final : public Proposer {
 public:
  /// Runs one of the drafter's steps, and waits for it.
  using Runner = std::function<StepResult(const StepPlan&)>;

  /// `target` has a draft, and `ranks` are those of a stage.
  ModelProposer(const ModelSpec& target, const Settings& settings, int ranks, Runner run);

  double cost() const override { return cost_; }
  void propose(std::span<DraftRequest> requests) override;

 private:
  /// The drafter's position whose logits give a request's next draft.
  int drafting_position(const DraftRequest& request) const;
  bool wants_more(const DraftRequest& request) const;
  /// The end of the positions that the first round computes.
  int first_round_end(const DraftRequest& request) const;
  void add_accepted(DraftRequest& request);
  void add_chunk(DraftRequest& request, std::span<const TokenId> tokens, int position);
  SampleRow sample_for(const DraftRequest& request);

  Runner run_;
  int shift_;  ///< From a position to that of its token: 1 for a head.
  int vocab_size_;
  int context_;
  double cost_;
  StepPlan plan_;
  std::vector<DraftRequest*> sampled_;  ///< By the plan's samples.
  std::vector<DraftRequest*> last_sampled_;
  std::vector<TokenId> tokens_;
};

}  // namespace lockstep
