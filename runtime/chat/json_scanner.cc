#include "runtime/chat/json_scanner.h"

#include <fmt/core.h>

#include <utility>

#include "runtime/calls/pattern.h"

namespace lockstep::chat {
namespace {

bool is_among(char c, std::string_view bytes) { return bytes.find(c) != std::string_view::npos; }

}  // namespace

void append_escaped(std::string_view text, std::string& json) {
  constexpr std::string_view kBytes = "\"\\\n\r\t";
  constexpr std::string_view kLetters = "\"\\nrt";
  for (const char c : text) {
    if (is_among(c, kBytes)) {
      json += {'\\', kLetters[kBytes.find(c)]};
    } else if (static_cast<unsigned char>(c) < ' ') {
      json += fmt::format("\\u{:04x}", int{c});
    } else {
      json += c;
    }
  }
}

std::string_view json_word(std::string_view word) {
  if (word == "true" || word == "True") return "true";
  if (word == "false" || word == "False") return "false";
  return word == "null" || word == "None" ? "null" : "";
}

JsonScanner::Step JsonScanner::push(char c, std::string& json) {
  if (place_ == Place::between) return take_between(c, json);
  if (place_ == Place::string) return take_in_string(c, json);
  if (place_ != Place::bare_key) return take_raw(c, json);
  if (c == ':') {
    json += "\":";
    place_ = Place::between;
  } else {
    append_escaped({&c, 1}, json);
  }
  return Step::more;
}

JsonScanner::Step JsonScanner::take_between(char c, std::string& json) {
  if (!is_space(c) && std::exchange(key_is_due_, false) && !quote_.empty() && c != '}' &&
      c != '"' && c != quote_[0]) {
    json += '"';
    place_ = Place::bare_key;
    return push(c, json);
  }
  in_number_ = word_.empty() && is_among(c, in_number_ ? "0123456789+-.Ee" : "0123456789-");
  if (!in_number_ && is_among(c, word_.empty() ? "tfnTFN" : "aelnorsu")) {
    word_ += c;
    return Step::more;
  }
  if (!word_.empty()) {
    const std::string word = std::exchange(word_, {});
    json += json_word(word).empty() ? std::string_view(word) : json_word(word);
  }
  if (!quote_.empty() && c == quote_[0]) {
    place_ = Place::opening_quote;
    return take_raw(c, json);
  }
  if (c == '"' || c == '\'') {
    closing_quote_ = c;
    place_ = Place::string;
    json += '"';
    return Step::more;
  }
  if (c == '}' || c == ']') {
    if (!brackets_.ends_with(c == '}' ? '{' : '[')) return Step::broken;
    brackets_.pop_back();
    json += c;
    return ended();
  }
  if (!in_number_ && !is_space(c) && !is_among(c, "{[,:")) return Step::broken;
  if (c == '{' || c == '[') brackets_ += c;
  if (c == '{' || c == ',') key_is_due_ = brackets_.ends_with('{');
  json += c;
  return Step::more;
}

JsonScanner::Step JsonScanner::take_in_string(char c, std::string& json) {
  if (std::exchange(escaped_, false)) {
    if (c != '\'') json += '\\';
    json += c;
  } else if (c == '\\') {
    escaped_ = true;
  } else if (c == closing_quote_) {
    json += '"';
    place_ = Place::between;
    return ended();
  } else {
    append_escaped({&c, 1}, json);
  }
  return Step::more;
}

JsonScanner::Step JsonScanner::take_raw(char c, std::string& json) {
  std::string text;
  const bool found = finder_.push(c, text);
  const bool opens = place_ == Place::opening_quote;
  if (opens && !text.empty()) {
    json += text.substr(0, text.size() - static_cast<size_t>(c != quote_[0]));
    return Step::broken;
  }
  append_escaped(text, json);
  if (!found) return Step::more;
  json += '"';
  place_ = opens ? Place::raw_string : Place::between;
  return opens ? Step::more : ended();
}

}  // namespace lockstep::chat
