#pragma once

#include <span>
#include <vector>

#include "runtime/scheduling/sequence.h"

namespace lockstep {

/// One sequence's part of the step that was just committed, and the drafts that it wants next.
struct DraftRequest {
  /// Its `tokens` have what that step gave it. It keeps its blocks, even if it has `finished`.
  const Sequence* sequence = nullptr;
  int first_row = 0;  ///< Among the step's tokens.
  int position = 0;   ///< Of that row.
  /// How many rows, from there, had the sequence's own tokens. Rejected drafts came after them.
  int count = 0;
  /// The most drafts that it can use; 0 within a prompt. Above 0, it may write to its last token's
  /// position and as many after that.
  int wanted = 0;
  std::vector<TokenId> drafts;  ///< Out. They are cut at the first that is not in the vocabulary.
};

/// Drafts with a model. It runs after each commit, and before the next plan.
class Proposer {
 public:
  virtual ~Proposer() = default;

  /// What one more round of drafting costs, as a share of one sequence's decode step.
  virtual double cost() const = 0;
  /// Throws if a rank fails.
  virtual void propose(std::span<DraftRequest> requests) = 0;
};

}  // namespace lockstep
