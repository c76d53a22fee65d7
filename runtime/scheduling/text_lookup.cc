#include "runtime/scheduling/text_lookup.h"

#include <algorithm>

namespace lockstep {
namespace {

using Text = std::span<const TokenId>;

/// A match is measured so far, even if a shorter one ended the search.
constexpr int kLongestMeasured = 32;
/// An edit replaces up to so many tokens, with up to as many.
constexpr int kLongestEdit = 2;
/// What each token that matches before an edit counts for, and the most that they all do.
constexpr double kBeforeEdit = 0.75;
constexpr double kMostBeforeEdit = 4;

struct Match {
  int end = 0;  ///< Where the tokens after it start.
  double score = 0;
};

/// How many tokens are equal, back from an end in each text, up to `most`.
int common(Text text, int end, Text tokens, int own_end, int most) {
  most = std::min({most, end, own_end});
  int length = 0;
  while (length < most && text[end - 1 - length] == tokens[own_end - 1 - length]) ++length;
  return length;
}

// An answer that edits its input goes on from the same place, which the few tokens since the edit
// would not find again.
double score_at(Text text, int end, Text tokens, int shortest, int longest) {
  const auto size = static_cast<int>(tokens.size());
  const int length = common(text, end, tokens, size, longest);
  if (shortest > 1 && length < shortest) return 0;
  // With no token after it, an edit is taken to have replaced one token with one.
  const int edit = length == 0 ? 1 : kLongestEdit;
  int before = 0;
  for (int dropped = 1; dropped <= edit; ++dropped) {
    for (int added = 1; added <= edit; ++added) {
      before = std::max(before, common(text, end - length - dropped, tokens, size - length - added,
                                       longest - length));
    }
  }
  return length + std::min(kBeforeEdit * before, kMostBeforeEdit);
}

// A scan, with no index to keep: it reads 4 bytes for each token whose keys the step will read.
Match find_in(Text text, Text tokens, const SpeculativeConfig& config) {
  const TokenId last = tokens.back();
  const TokenId previous = tokens.size() > 1 ? tokens[tokens.size() - 2] : last;
  const TokenId* const data = text.data();
  Match best;
  for (int end = static_cast<int>(text.size()) - 1; end > 0; --end) {
    if (data[end - 1] != last && (end == 1 || data[end - 2] != previous)) continue;
    const double score = score_at(text, end, tokens, config.lookup_min, config.lookup_max);
    if (score > best.score) best = {end, score};
    if (best.score >= config.lookup_max) break;
  }
  return best;
}

}  // namespace

Continuation look_up(Text tokens, Text source, const SpeculativeConfig& config, int count) {
  const Match own = find_in(tokens, tokens, config);
  const Match other = find_in(source, tokens, config);
  const bool is_own = own.score >= other.score;
  const Match best = is_own ? own : other;
  if (best.score < 1) return {};

  const Text text = is_own ? tokens : source;
  const Text after = text.subspan(best.end);
  const int longest = std::max(config.lookup_max, kLongestMeasured);
  Continuation found{.matched = static_cast<int>(score_at(text, best.end, tokens, 1, longest))};
  // Text that has come round to its own end is taken to repeat.
  if (!is_own) count = std::min(count, static_cast<int>(after.size()));
  for (int index = 0; index < count; ++index) found.tokens.push_back(after[index % after.size()]);
  return found;
}

}  // namespace lockstep
