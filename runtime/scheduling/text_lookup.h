#pragma once

#include <lockstep/tokenizer.h>

#include <span>
#include <vector>

#include "runtime/scheduling/speculative_config.h"

namespace lockstep {

/// What followed an earlier copy of a sequence's last tokens.
struct Continuation {
  int matched = 0;  ///< How many tokens that copy has. Those before an edit count for less.
  std::vector<TokenId> tokens;
};

/// Finds the best copy of the end of `tokens` that stands earlier in them, or in `source`; of equal
/// ones, the latest. Gives up to `count` of the tokens after it.
Continuation look_up(std::span<const TokenId> tokens, std::span<const TokenId> source,
                     const SpeculativeConfig& config, int count);

}  // namespace lockstep
