#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "core/json.h"

namespace lockstep::openai {

/// Writes JSON a piece at a time. A large reply would take ten times its size as one `Json`.
class JsonWriter {
 public:
  explicit JsonWriter(size_t expected_bytes = 0) { text_.reserve(expected_bytes); }

  /// The name needs no escapes.
  JsonWriter& key(std::string_view name) {
    separate().append("\"").append(name).append("\":");
    return *this;
  }
  void value(const Json& value) { separate() += to_text(value); }
  /// A value, or some members, that are JSON already.
  void verbatim(std::string_view json) { separate() += json; }
  /// Those of an object that is not empty.
  void members(const Json& object) {
    const std::string text = to_text(object);
    verbatim(std::string_view(text).substr(1, text.size() - 2));
  }
  /// `fill` writes the members.
  template <typename Fill>
  void object(const Fill& fill) {
    separate() += '{';
    fill();
    text_ += '}';
  }
  template <typename Fill>
  void array(const Fill& fill) {
    separate() += '[';
    fill();
    text_ += ']';
  }

  std::string take() { return std::move(text_); }

 private:
  std::string& separate() {
    if (!text_.empty() && std::string_view("{[:").find(text_.back()) == std::string_view::npos) {
      text_ += ',';
    }
    return text_;
  }

  std::string text_;
};

}  // namespace lockstep::openai
