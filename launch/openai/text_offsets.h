#pragma once

#include <lockstep/tokenizer.h>

#include <span>
#include <string_view>
#include <vector>

namespace lockstep::openai {

/// Finds where each token of a choice starts in the text that is returned, in characters. A token
/// that adds no text, such as a start token, is where the next one starts.
class TextOffsets {
 public:
  /// The answer goes on from `before`. With no tokenizer there is no text. It outlives this.
  TextOffsets(const Tokenizer* tokenizer, bool skip_special_tokens,
              std::span<const TokenId> before);

  /// For a prompt whose `text` comes before the answer.
  void add_echo(std::span<const TokenId> tokens, std::string_view text,
                std::vector<size_t>& offsets);
  /// `text` is what was sent with these tokens. None starts past the end of a finished text.
  void add(std::span<const TokenId> tokens, std::string_view text, bool finished,
           std::vector<size_t>& offsets);

 private:
  size_t start_of(TokenId token);

  const Tokenizer* tokenizer_;
  bool skip_special_tokens_;
  /// A token's text depends on those before it, so it is decoded after a few that are counted.
  std::vector<TokenId> window_;
  size_t counted_tokens_ = 0;
  size_t decoded_ = 0;
  size_t sent_ = 0;
};

}  // namespace lockstep::openai
