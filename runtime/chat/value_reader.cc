#include "runtime/chat/value_reader.h"

#include <algorithm>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>

#include "core/json.h"
#include "runtime/calls/pattern.h"

namespace lockstep::chat {
namespace {

using enum ParameterTypes::Type;

/// The types that a text with this first byte may have, other than a string.
unsigned types_from(char first) {
  if (first == '{') return object;
  if (first == '[') return array;
  if (first == 'n' || first == 'N') return null;
  if (first == 't' || first == 'T' || first == 'f' || first == 'F') return boolean;
  return first == '-' || (first >= '0' && first <= '9') ? integer | fraction : 0;
}

/// Empty unless the text is one list or dict.
std::string json_of_python(std::string_view text) {
  JsonScanner scanner;
  std::string json;
  auto step = JsonScanner::Step::more;
  for (const char c : text) {
    if (step != JsonScanner::Step::more) return {};
    step = scanner.push(c, json);
  }
  return step == JsonScanner::Step::end ? json : std::string();
}

}  // namespace

void ValueReader::push(char c, std::string& json) {
  const bool is_padding = on_lines_ && c == '\n';
  if (std::exchange(is_first_, false) && is_padding) return;
  if (std::exchange(holds_line_break_, is_padding)) take('\n', json);
  if (!is_padding) take(c, json);
}

void ValueReader::take(char c, std::string& json) {
  if (place_ == Place::undecided && !may_be_string() && held_.empty()) {
    if (is_space(c)) return;
    if (c == '{' || c == '[') place_ = Place::structure;
  }
  if (place_ == Place::structure) {
    const JsonScanner::Step step = scanner_.push(c, json);
    if (step != JsonScanner::Step::more) place_ = Place::past_structure;
    if (step == JsonScanner::Step::broken) json += c;
  } else if (place_ == Place::past_structure) {
    json += c;
  } else if (place_ == Place::string) {
    append_escaped({&c, 1}, json);
  } else {
    held_ += c;
    if (may_be_string() && !may_be_other()) begin_string(json);
  }
}

bool ValueReader::may_be_other() const {
  const unsigned types = types_ & types_from(held_.front());
  if (types & (integer | fraction)) {
    return std::string_view("0123456789+-.Ee").find(held_.back()) != std::string_view::npos;
  }
  if (!(types & (null | boolean))) return types != 0;
  return std::ranges::any_of(
      std::initializer_list<std::string_view>{"null", "None", "true", "True", "false", "False"},
      [&](std::string_view word) { return word.starts_with(held_); });
}

std::string ValueReader::held_as_other() const {
  std::string text = held_.substr(0, held_.find_last_not_of(" \t\r\n") + 1);
  if (may_be_string() && text != held_) return {};
  const std::string_view word = json_word(text);
  if (!word.empty() && (spelling_ != Values::json || !may_be_string())) return std::string(word);
  if (spelling_ == Values::python && (text.starts_with('{') || text.starts_with('['))) {
    text = json_of_python(text);
  }
  if (!Json::accept(text)) return {};
  const bool is_fraction =
      (types_from(text.front()) & fraction) && text.find_first_of(".Ee") != std::string::npos;
  return may_be_string() && is_fraction && !(types_ & fraction) ? std::string() : text;
}

void ValueReader::begin_string(std::string& json) {
  json += '"';
  append_escaped(std::exchange(held_, {}), json);
  place_ = Place::string;
}

void ValueReader::finish(std::string& json) {
  if (place_ == Place::undecided) {
    const std::string other = held_as_other();
    json += other;
    if (other.empty()) begin_string(json);
  }
  if (place_ == Place::string) json += '"';
}

}  // namespace lockstep::chat
