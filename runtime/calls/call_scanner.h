#pragma once

#include <optional>
#include <string>

namespace lockstep::chat {

inline bool is_space(char c) { return c == ' ' || c == '\n' || c == '\t' || c == '\r'; }

/// Follows a JSON object a byte at a time, for as long as it could be a call. It finds the members
/// and the end, and leaves the finer points of JSON to a real parser.
class CallScanner {
 public:
  enum class Step {
    other,
    argument,  ///< The byte belongs to the value of "arguments" or "parameters".
    end,
    no_call,  ///< The byte is not taken.
  };

  /// Takes the bytes after the opening brace.
  Step push(char c);

  const std::string& text() const { return text_; }
  /// Each value as it was written.
  const std::optional<std::string>& name() const { return name_; }
  const std::optional<std::string>& arguments() const { return arguments_; }

 private:
  enum class Member { key, type, name, arguments };

  Step take(char c);
  Step start_value();
  Step keep(char c);

  std::string text_ = "{";
  int depth_ = 0;  ///< Within the current value.
  bool in_string_ = false;
  bool escaped_ = false;
  Member member_ = Member::key;
  std::string key_;
  std::optional<std::string> type_;
  std::optional<std::string> name_;
  std::optional<std::string> arguments_;
};

}  // namespace lockstep::chat
