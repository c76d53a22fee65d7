#pragma once

#include <utility>
#include <vector>

#include "runtime/scheduling/block_tables.h"
#include "runtime/scheduling/speculative_config.h"

namespace lockstep {

/// Estimates, as shares of the time of one sequence's decode step.
struct DraftCosts {
  double row = 0;    ///< One more token in a step.
  double round = 0;  ///< One more token from a proposer.
  double step = 0;   ///< What a step loses by having any drafts.
  int streamed_rows = 0;
  double staging = 0;  ///< What it loses by having more tokens than that.
};

/// Gives a sequence the drafts for its next step, once a step has given it tokens. `load` is how
/// many sequences share a step.
class Speculation {
 public:
  Speculation(SpeculativeConfig config, const DraftCosts& costs, BlockTables& tables)
      : config_(std::move(config)), costs_(costs), tables_(tables) {}

  /// From its own text.
  void look_up(Sequence& sequence, int load) const;
  /// How many drafts it wants of a proposer. It gets the blocks for those.
  int reserve(Sequence& sequence, int load) const;
  /// With offloading, `reserve` takes no block: the proposer would write to it before the next step
  /// had saved what it held. So the step that verifies `drafts` takes them as it is planned.
  void reserve_early(Sequence& sequence, int drafts) const;
  /// Takes a proposer's.
  void take(Sequence& sequence, std::vector<TokenId> drafts, int load) const;

 private:
  /// The most drafts that may follow its tokens.
  int room(const Sequence& sequence) const;
  DraftPrice price(int load, double round) const;
  void offer(Sequence& sequence, int load) const;

  SpeculativeConfig config_;
  DraftCosts costs_;
  BlockTables& tables_;
};

}  // namespace lockstep
