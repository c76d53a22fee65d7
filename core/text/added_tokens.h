#pragma once

#include <lockstep/tokenizer.h>

#include <functional>
#include <string>
#include <vector>

#include "core/text/pattern.h"
#include "core/text/pre_tokenizer.h"
#include "core/text/prefix_tree.h"

namespace lockstep::text {

/// A token that is found in the text as a whole, before the model sees it.
struct AddedToken {
  /// From a string, or an object with `content`. `special` applies where it does not say.
  static AddedToken from(const Config& setting, bool special);

  std::string content;
  TokenId id = 0;
  bool special = false;      ///< Decoding may skip it.
  bool normalized = false;   ///< It is looked for after normalising, not before.
  bool single_word = false;  ///< It does not match inside a word.
  bool strips_left = false;  ///< It swallows the white space on that side.
  bool strips_right = false;
};

/// Finds added tokens: the leftmost first, and of those the longest.
class AddedTokenFinder {
 public:
  void add(AddedToken token);

  /// Hands over the tokens and the text between them, in order.
  void split(Piece piece, const std::function<void(TokenId)>& on_token,
             const OnPiece& on_text) const;

 private:
  const AddedToken* longest_prefix(std::string_view text) const;
  bool touches_word(std::string_view before, std::string_view after) const;

  std::vector<AddedToken> tokens_;
  PrefixTree places_;  ///< In `tokens_`.
  Pattern word_character_ = Pattern::regex(R"(\w)");
};

}  // namespace lockstep::text
