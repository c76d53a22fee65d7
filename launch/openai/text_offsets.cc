#include "launch/openai/text_offsets.h"

#include <algorithm>

namespace lockstep::openai {
namespace {

size_t count_characters(std::string_view bytes) {
  return std::ranges::count_if(bytes, starts_character);
}

}  // namespace

TextOffsets::TextOffsets(const Tokenizer* tokenizer, const SamplingParams& sampling,
                         bool constrained, std::span<const TokenId> before)
    : tokenizer_(tokenizer) {
  if (tokenizer)
    detokenizer_.emplace(*tokenizer, before, sampling.skip_special_tokens, constrained);
}

// The text may be the client's own, to which the tokenizer has added a start token or a space.
void TextOffsets::add_echo(std::span<const TokenId> tokens, std::string_view text,
                           std::vector<size_t>& offsets) {
  const size_t length = count_characters(text);
  for (const TokenId token : tokens) {
    const bool within_character = !text.empty() && !starts_character(text.front());
    offsets.push_back(decoded_ - within_character);
    if (!tokenizer_) continue;
    const std::string bytes = tokenizer_->token_bytes(token);
    std::string_view piece = bytes;
    if (!text.starts_with(piece) && piece.starts_with(' ') && !text.starts_with(' ')) {
      piece.remove_prefix(1);
    }
    if (!text.starts_with(piece) && tokenizer_->decode({&token, 1}, true).empty()) continue;
    piece = text.substr(0, piece.size());
    decoded_ += count_characters(piece);
    text.remove_prefix(piece.size());
  }
  decoded_ = sent_ = length;
}

void TextOffsets::add(std::span<const TokenId> tokens, std::string_view text, bool finished,
                      std::vector<size_t>& offsets) {
  sent_ += count_characters(text);
  for (const TokenId token : tokens) {
    size_t start = decoded_;
    if (detokenizer_) {
      start += count_characters(detokenizer_->held());
      const std::string piece = detokenizer_->push(token);
      decoded_ += count_characters(piece);
      // The piece may begin with what earlier tokens left unsettled.
      const std::string own = tokenizer_->token_bytes(token);
      if (!own.empty() && starts_character(own.front()) && piece.ends_with(own)) {
        start = decoded_ - count_characters(own);
      }
    }
    offsets.push_back(finished ? std::min(start, sent_) : start);
  }
}

}  // namespace lockstep::openai
