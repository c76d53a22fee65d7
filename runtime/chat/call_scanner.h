#pragma once

#include <optional>
#include <string>

#include "runtime/chat/json_scanner.h"

namespace lockstep::chat {

/// Follows a JSON object a byte at a time, for as long as it could be a call.
class CallScanner {
 public:
  using Step = JsonScanner::Step;

  /// Takes the bytes after the opening brace.
  Step push(char c);

  /// Once it is whole.
  const std::optional<std::string>& name() const { return name_; }
  /// As far as they have come. Those that stand in a string come all at once.
  const std::string& arguments() const { return arguments_; }
  /// Whether the last byte was one of theirs.
  bool took_argument() const { return took_argument_; }

 private:
  enum class Place { before_key, key, before_colon, before_value, value, after_value };

  Step take_punctuation(char c);
  /// Returns whether a call can have it.
  bool keep_value();
  bool has_arguments_key() const { return key_ == "\"arguments\"" || key_ == "\"parameters\""; }

  Place place_ = Place::before_key;
  JsonScanner scanner_;
  std::string key_;
  std::string string_;  ///< The value, unless it is the object of arguments.
  bool took_argument_ = false;
  std::optional<std::string> name_;
  std::string arguments_;
};

}  // namespace lockstep::chat
