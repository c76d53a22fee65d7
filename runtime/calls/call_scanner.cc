#include "runtime/calls/call_scanner.h"

#include <string_view>
#include <utility>

namespace lockstep::chat {

CallScanner::Step CallScanner::push(char c) {
  const Step step = take(c);
  if (step != Step::no_call) text_ += c;
  return step;
}

CallScanner::Step CallScanner::take(char c) {
  if (in_string_) {
    if (static_cast<unsigned char>(c) < ' ') return Step::no_call;
    in_string_ = escaped_ || c != '"';
    escaped_ = !escaped_ && c == '\\';
    return keep(c);
  }
  if (depth_ == 0) {
    if (is_space(c)) return Step::other;
    if (c == '}')
      return type_.value_or("\"function\"") == "\"function\"" ? Step::end : Step::no_call;
    if (member_ == Member::key && c == ':') return start_value();
    if (member_ == Member::key && c != '"') return Step::no_call;
    if (c == ',') {
      member_ = Member::key;
      return Step::other;
    }
  }
  constexpr std::string_view kOutsideStrings = "{}[]\",:0123456789+-.Eaeflnrstu";
  if (!is_space(c) && kOutsideStrings.find(c) == std::string_view::npos) return Step::no_call;
  if (c == '"') in_string_ = true;
  if (c == '{' || c == '[') ++depth_;
  if ((c == '}' || c == ']') && --depth_ < 0) return Step::no_call;
  return keep(c);
}

CallScanner::Step CallScanner::start_value() {
  const std::string key = std::exchange(key_, {});
  const auto start = [this](Member member, std::optional<std::string>& value) {
    if (value) return Step::no_call;
    member_ = member;
    value.emplace();
    return Step::other;
  };
  if (key == "\"type\"") return start(Member::type, type_);
  if (key == "\"name\"") return start(Member::name, name_);
  if (key == "\"arguments\"" || key == "\"parameters\"")
    return start(Member::arguments, arguments_);
  return Step::no_call;
}

CallScanner::Step CallScanner::keep(char c) {
  if (member_ == Member::arguments) {
    *arguments_ += c;
    return Step::argument;
  }
  (member_ == Member::key ? key_ : member_ == Member::name ? *name_ : *type_) += c;
  return Step::other;
}

}  // namespace lockstep::chat
