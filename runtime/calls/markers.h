#pragma once

#include <lockstep/tokenizer.h>

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::chat {

/// The special tokens that some markers are made of. An answer must show them to be parsed.
std::vector<TokenId> special_tokens_in(std::span<const std::string_view> markers,
                                       const Tokenizer& tokenizer);

/// Finds a marker in text that comes a byte at a time.
class MarkerFinder {
 public:
  explicit MarkerFinder(std::string_view marker = {}) : marker_(marker) {}

  /// Appends to `text` what can no longer be part of the marker. Returns whether `c` ends one.
  bool push(char c, std::string& text);

 private:
  std::string_view marker_;
  std::string held_;
};

}  // namespace lockstep::chat
