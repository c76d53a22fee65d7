#pragma once

#include <lockstep/tokenizer.h>

#include <span>
#include <vector>

namespace lockstep {

/// What followed an earlier copy of a sequence's last tokens.
struct Continuation {
  int matched = 0;  ///< How many tokens that copy has, up to `kLongestCounted` or `longest`.
  std::vector<TokenId> tokens;

  static constexpr int kLongestCounted = 32;
};

/// Finds the longest run, of up to `longest` tokens, that ends `tokens` and also stands earlier in
/// them or in `source`; of equal ones, the latest. Gives up to `count` of the tokens after it.
Continuation look_up(std::span<const TokenId> tokens, std::span<const TokenId> source, int longest,
                     int count);

}  // namespace lockstep
