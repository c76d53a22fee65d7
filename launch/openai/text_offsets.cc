#include "launch/openai/text_offsets.h"

#include <algorithm>
#include <string>

#include "core/utf8_bytes.h"

namespace lockstep::openai {
namespace {

constexpr size_t kWindowTokens = 8;

}  // namespace

TextOffsets::TextOffsets(const Tokenizer* tokenizer, bool skip_special_tokens,
                         std::span<const TokenId> before)
    : tokenizer_(tokenizer), skip_special_tokens_(skip_special_tokens) {
  before = before.last(std::min(before.size(), kWindowTokens));
  window_.assign(before.begin(), before.end());
  counted_tokens_ = window_.size();
}

size_t TextOffsets::start_of(TokenId token) {
  if (!tokenizer_) return 0;
  const size_t start = decoded_;
  const std::string counted =
      tokenizer_->decode(std::span(window_).first(counted_tokens_), skip_special_tokens_);
  window_.push_back(token);
  const std::string text = tokenizer_->decode(window_, skip_special_tokens_);
  // Part of a character is counted once the rest has come, or surely will not.
  const bool may_be_partial = text.ends_with("\uFFFD");
  if (may_be_partial && window_.size() < counted_tokens_ + 2 * kWindowTokens) return start;
  if (text == counted) {
    window_.resize(counted_tokens_);
    return start;
  }
  const size_t grown = decoded_ + utf8::length(text);
  decoded_ = std::max(start, grown - std::min(grown, utf8::length(counted)));
  window_.erase(window_.begin(), window_.begin() + static_cast<ptrdiff_t>(counted_tokens_));
  counted_tokens_ = window_.size();
  // What it settles may begin with bytes of earlier tokens that made no character.
  const std::string own = tokenizer_->token_bytes(token);
  const bool stands_last =
      !own.empty() && !utf8::is_continuation(own.front()) && text.ends_with(own);
  return stands_last ? decoded_ - std::min(decoded_ - start, utf8::length(own)) : start;
}

// The text may be the client's own, to which the tokenizer has added a start token or a space.
void TextOffsets::add_echo(std::span<const TokenId> tokens, std::string_view text,
                           std::vector<size_t>& offsets) {
  const size_t length = utf8::length(text);
  for (const TokenId token : tokens) {
    const bool within_character = !text.empty() && utf8::is_continuation(text.front());
    offsets.push_back(decoded_ - within_character);
    if (!tokenizer_) continue;
    const std::string bytes = tokenizer_->token_bytes(token);
    std::string_view piece = bytes;
    if (!text.starts_with(piece) && piece.starts_with(' ') && !text.starts_with(' ')) {
      piece.remove_prefix(1);
    }
    if (!text.starts_with(piece) && tokenizer_->decode({&token, 1}, true).empty()) continue;
    piece = text.substr(0, piece.size());
    decoded_ += utf8::length(piece);
    text.remove_prefix(piece.size());
  }
  decoded_ = sent_ = length;
}

void TextOffsets::add(std::span<const TokenId> tokens, std::string_view text, bool finished,
                      std::vector<size_t>& offsets) {
  sent_ += utf8::length(text);
  for (const TokenId token : tokens) {
    const size_t start = start_of(token);
    offsets.push_back(finished ? std::min(start, sent_) : start);
  }
}

}  // namespace lockstep::openai
