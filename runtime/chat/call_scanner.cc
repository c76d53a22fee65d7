#include "runtime/chat/call_scanner.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "core/json.h"
#include "runtime/calls/pattern.h"

namespace lockstep::chat {

CallScanner::Step CallScanner::push(char c) {
  if (place_ != Place::key && place_ != Place::value) return take_punctuation(c);
  const bool is_key = place_ == Place::key;
  const Step step = scanner_.push(c, is_key ? key_ : took_argument_ ? arguments_ : string_);
  if (step != Step::end) return step;
  place_ = is_key ? Place::before_colon : Place::after_value;
  return is_key || took_argument_ || keep_value() ? Step::more : Step::broken;
}

CallScanner::Step CallScanner::take_punctuation(char c) {
  took_argument_ = false;
  if (is_space(c)) return Step::more;
  if (place_ == Place::before_key && c == '"') {
    key_.clear();
    place_ = Place::key;
    return push(c);
  }
  if (place_ == Place::before_colon && c == ':') {
    place_ = Place::before_value;
    const bool is_due = has_arguments_key()  ? arguments_.empty()
                        : key_ == "\"name\"" ? !name_
                                             : key_ == "\"type\"" || key_ == "\"id\"";
    return is_due ? Step::more : Step::broken;
  }
  if (place_ == Place::before_value && (c == '"' || (c == '{' && has_arguments_key()))) {
    took_argument_ = c == '{';
    place_ = Place::value;
    return push(c);
  }
  if (place_ != Place::after_value || (c != ',' && c != '}')) return Step::broken;
  place_ = Place::before_key;
  return c == '}' ? Step::end : Step::more;
}

bool CallScanner::keep_value() {
  const Json value = Json::parse(std::exchange(string_, {}), nullptr, /*allow_exceptions=*/false);
  if (!value.is_string()) return false;
  const auto& text = value.get_ref<const std::string&>();
  if (key_ == "\"name\"") name_ = text;
  if (!has_arguments_key()) return key_ != "\"type\"" || text == "function";
  // Some write them as OpenAI sends them: JSON in a string.
  if (!Json::accept(text) || text[text.find_first_not_of(" \t\r\n")] != '{') return false;
  arguments_ = text;
  return true;
}

}  // namespace lockstep::chat
