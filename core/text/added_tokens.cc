#include "core/text/added_tokens.h"

#include "core/text/utf8.h"

namespace lockstep::text {

AddedToken AddedToken::from(const Config& setting, bool special) {
  if (setting.is_text()) {
    return {.content = setting.as_text(), .special = special, .normalized = !special};
  }
  special = setting.flag("special", special);
  return {.content = setting["content"].as_text(),
          .special = special,
          .normalized = setting.flag("normalized", !special),
          .single_word = setting.flag("single_word", false),
          .strips_left = setting.flag("lstrip", false),
          .strips_right = setting.flag("rstrip", false)};
}

void AddedTokenFinder::add(AddedToken token) {
  places_.add(token.content, static_cast<int32_t>(tokens_.size()));
  tokens_.push_back(std::move(token));
}

void AddedTokenFinder::split(Piece piece, const std::function<void(TokenId)>& on_token,
                             const OnPiece& on_text) const {
  const std::string_view text = piece.text;
  size_t done = 0;
  size_t spaces_end = 0;  // Remembered, so that no run of white space is walked twice.
  for (size_t at = 0; at < text.size();) {
    const AddedToken* token = longest_prefix(text.substr(at));
    if (!token) {
      ++at;
      continue;
    }
    size_t begin = at;
    at += token->content.size();
    if (token->single_word && touches_word(text.substr(0, begin), text.substr(at))) continue;

    if (token->strips_left && done < begin) {
      begin = done + utf8::strip_right(text.substr(done, begin - done), utf8::is_space).size();
    }
    if (token->strips_right && spaces_end < at) {
      spaces_end = text.size() - utf8::strip_left(text.substr(at), utf8::is_space).size();
    }
    const size_t end = token->strips_right ? spaces_end : at;
    if (done < begin) on_text(piece.slice(done, begin));
    if (!token->strips_left || done < end) on_token(token->id);
    done = end;
  }
  if (done < text.size()) on_text(piece.slice(done, text.size()));
}

const AddedToken* AddedTokenFinder::longest_prefix(std::string_view text) const {
  const AddedToken* longest = nullptr;
  places_.for_each_prefix(text, [&](size_t, int32_t place) { longest = &tokens_[place]; });
  return longest;
}

bool AddedTokenFinder::touches_word(std::string_view before, std::string_view after) const {
  std::string neighbours;
  if (!before.empty()) utf8::append(neighbours, utf8::last(before).code);
  if (!after.empty()) utf8::append(neighbours, utf8::first(after).code);
  bool found = false;
  word_character_.for_each_match(neighbours, [&](size_t, size_t) { found = true; });
  return found;
}

}  // namespace lockstep::text
