#include "runtime/scheduling/text_lookup.h"

#include <algorithm>

namespace lockstep {
namespace {

struct Match {
  int end = 0;  ///< Where the tokens after it start.
  int length = 0;
};

/// How many tokens before `end` equal the last of `tokens`, up to `most`.
int length_at(std::span<const TokenId> text, int end, std::span<const TokenId> tokens, int most) {
  most = std::min({most, end, static_cast<int>(tokens.size())});
  int length = 0;
  while (length < most && text[end - 1 - length] == tokens[tokens.size() - 1 - length]) ++length;
  return length;
}

// A scan, with no index to keep: it reads 4 bytes for each token whose keys the step will read.
Match find_in(std::span<const TokenId> text, std::span<const TokenId> tokens, int longest) {
  const TokenId last = tokens.back();
  const TokenId* const data = text.data();
  Match best;
  for (int end = static_cast<int>(text.size()) - 1; end > 0 && best.length < longest; --end) {
    if (data[end - 1] != last) continue;
    const int length = length_at(text, end, tokens, longest);
    if (length > best.length) best = {end, length};
  }
  return best;
}

}  // namespace

Continuation look_up(std::span<const TokenId> tokens, std::span<const TokenId> source, int longest,
                     int count) {
  const Match own = find_in(tokens, tokens, longest);
  const Match other = find_in(source, tokens, longest);
  const bool is_own = own.length >= other.length;
  const Match best = is_own ? own : other;
  if (best.length == 0) return {};

  const std::span<const TokenId> text = is_own ? tokens : source;
  const std::span<const TokenId> after = text.subspan(best.end);
  Continuation found{.matched = length_at(text, best.end, tokens,
                                          std::max(longest, Continuation::kLongestCounted))};
  // Text that has come round to its own end is taken to repeat.
  if (!is_own) count = std::min(count, static_cast<int>(after.size()));
  for (int index = 0; index < count; ++index) found.tokens.push_back(after[index % after.size()]);
  return found;
}

}  // namespace lockstep
