#include "runtime/chat/call_writer.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include <utility>

namespace lockstep::chat {
namespace {

using Kind = Part::Kind;

class CallWriter {
 public:
  /// `stand_in`, if set, is written in place of arguments in JSON.
  CallWriter(const CallFormat& format, const Json& calls, std::string_view stand_in = {})
      : format_(format), calls_(calls), stand_in_(stand_in) {}

  std::string write() {
    // A format that has one call an answer is written again for each.
    for (; index_ < calls_.size(); ++index_) write(format_.pattern);
    return std::move(text_);
  }

 private:
  const Json& function() const { return calls_[index_]["function"]; }

  void write(const Pattern& pattern) {
    for (const Part& part : pattern) write_part(part);
  }

  void write_part(const Part& part) {
    switch (part.kind) {
      case Kind::text:
      case Kind::gap:
        text_ += part.text;
        return;
      case Kind::word:
        text_ += std::to_string(index_);
        return;
      case Kind::name:
        text_ += function()["name"].get_ref<const std::string&>();
        return;
      case Kind::object:
        text_ += fmt::format(R"({{"name": {}, "{}": {}}})", to_text(function()["name"]),
                             format_.arguments_key, arguments());
        return;
      case Kind::arguments:
        text_ += format_.quote.empty() ? arguments() : quoted(function()["arguments"]);
        return;
      case Kind::key:
        text_ += key_;
        return;
      case Kind::value:
      case Kind::string_value:
      case Kind::json_value:
        text_ += fmt::format("{0}{1}{0}", part.text,
                             value_->is_string() ? value_->get<std::string>() : to_text(*value_));
        return;
      case Kind::either:  // Among parameters, the first is for a string and the last for the rest.
        return write(value_ && !value_->is_string() ? part.branches.back() : part.branches[0]);
      case Kind::parameters:
        for (const auto& entry : function()["arguments"].items()) {
          key_ = entry.key();
          value_ = &entry.value();
          write(part.branches[0]);
        }
        value_ = nullptr;
        return;
      case Kind::calls:
        for (write(part.branches[0]); index_ + 1 < calls_.size(); write(part.branches[0])) {
          write(part.branches[1]);
          ++index_;
        }
        return;
      default:
        return;
    }
  }

  std::string arguments() const {
    return stand_in_.empty() ? to_text(function()["arguments"]) : std::string(stand_in_);
  }

  std::string quoted(const Json& value) const {
    if (value.is_string()) return fmt::format("{0}{1}{0}", format_.quote, value.get<std::string>());
    if (!value.is_structured()) return to_text(value);
    std::string text;
    for (const auto& entry : value.items()) {
      if (!text.empty()) text += ',';
      if (value.is_object()) text += entry.key() + ":";
      text += quoted(entry.value());
    }
    return value.is_object() ? "{" + text + "}" : "[" + text + "]";
  }

  const CallFormat& format_;
  const Json& calls_;
  std::string_view stand_in_;
  size_t index_ = 0;
  std::string key_;
  const Json* value_ = nullptr;
  std::string text_;
};

}  // namespace

std::string write_calls(const CallFormat& format, const Json& calls) {
  return CallWriter(format, calls).write();
}

std::string write_example(const CallFormat& format) {
  const Json calls =
      Json::parse(R"([{"function": {"name": "NAME", "arguments": {"KEY": "VALUE"}}}])");
  return CallWriter(format, calls, "{...}").write();
}

}  // namespace lockstep::chat
