#pragma once

#include <string>

#include "runtime/calls/parameter_types.h"
#include "runtime/chat/json_scanner.h"

namespace lockstep::chat {

/// Turns the text of one parameter into JSON, as early as its types allow. Where it could be a
/// string or something else, it is the other thing.
class ValueReader {
 public:
  /// `on_lines` is Qwen's way: a line break at each end is not the value's, and a text that could
  /// be a string is read as one of Python's words all the same.
  explicit ValueReader(unsigned types = ParameterTypes::any, bool on_lines = false)
      : types_(types), on_lines_(on_lines) {}

  void push(char c, std::string& json);
  void finish(std::string& json);

 private:
  enum class Place { undecided, string, structure, past_structure };

  void take(char c, std::string& json);
  bool may_be_string() const { return (types_ & ParameterTypes::string) != 0; }
  bool may_be_other() const;
  /// Empty if what is held is a string.
  std::string held_as_other() const;
  void begin_string(std::string& json);

  unsigned types_;
  bool on_lines_;
  bool is_first_ = true;
  bool holds_line_break_ = false;
  Place place_ = Place::undecided;
  std::string held_;
  JsonScanner scanner_;
};

}  // namespace lockstep::chat
