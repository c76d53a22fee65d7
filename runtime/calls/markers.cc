#include "runtime/calls/markers.h"

#include <set>

namespace lockstep::chat {

std::vector<TokenId> special_tokens_in(std::span<const std::string_view> markers,
                                       const Tokenizer& tokenizer) {
  std::set<TokenId> found;
  for (const std::string_view marker : markers) {
    for (const TokenId token : tokenizer.encode(marker, /*add_special_tokens=*/false)) {
      const std::span<const TokenId> alone(&token, 1);
      const bool is_hidden = tokenizer.decode(alone, /*skip_special_tokens=*/true).empty() &&
                             !tokenizer.decode(alone, /*skip_special_tokens=*/false).empty();
      // The token for unknown text is special too.
      if (is_hidden && marker.find(tokenizer.token_bytes(token)) != std::string_view::npos) {
        found.insert(token);
      }
    }
  }
  return {found.begin(), found.end()};
}

bool MarkerFinder::push(char c, std::string& text) {
  held_ += c;
  for (; !marker_.starts_with(held_); held_.erase(0, 1)) text += held_[0];
  if (held_.size() < marker_.size()) return false;
  held_.clear();
  return true;
}

}  // namespace lockstep::chat
