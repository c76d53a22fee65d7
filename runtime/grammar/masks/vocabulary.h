#pragma once

#include <lockstep/tokenizer.h>
#include <xgrammar/tokenizer_info.h>

#include <array>
#include <map>
#include <string>
#include <vector>

namespace lockstep::grammar {

// A model's tokens as bytes, indexed for building masks.
struct Vocabulary {
  Vocabulary(const Tokenizer& tokenizer, int size);

  int size() const { return static_cast<int>(bytes.size()); }
  bool has(TokenId token) const { return token >= 0 && token < size(); }
  // Of a mask.
  size_t words() const { return (bytes.size() + 31) / 32; }

  std::vector<std::string> bytes;  // Empty for an id that the tokenizer lacks.
  std::vector<bool> special;       // Never part of an answer, since it may not be shown.
  // The tokens that spell something else at the start of a text.
  std::map<TokenId, std::string> at_start;

  // It sorts the ordinary tokens by their bytes. What follows is by place in that order.
  xgrammar::TokenizerInfo index{xgrammar::NullObj{}};
  std::vector<int> shared_with_previous;
  std::array<int, 257> first_with_byte{};
  size_t longest = 0;  // In bytes.
};

// XGrammar's index of these tokens, by id. It leaves out the empty ones.
xgrammar::TokenizerInfo index_tokens(const std::vector<std::string>& tokens);

inline void set_bit(std::span<uint32_t> words, TokenId token, bool value) {
  const uint32_t bit = 1U << token % 32;
  words[token / 32] = value ? words[token / 32] | bit : words[token / 32] & ~bit;
}

}  // namespace lockstep::grammar
