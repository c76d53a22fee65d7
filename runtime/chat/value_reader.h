#pragma once

#include <string>

#include "runtime/calls/call_format.h"
#include "runtime/calls/parameter_types.h"
#include "runtime/chat/json_scanner.h"

namespace lockstep::chat {

/// Turns the text of one parameter into JSON, as early as its types allow. Where it could be a
/// string or something else, it is the other thing.
class ValueReader {
 public:
  using Values = CallFormat::Values;

  ValueReader() = default;
  /// With `on_lines`, a line break at each end is not the value's.
  ValueReader(unsigned types, Values spelling, bool on_lines)
      : types_(types), spelling_(spelling), on_lines_(on_lines) {}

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

  unsigned types_ = ParameterTypes::any;
  Values spelling_ = Values::json;
  bool on_lines_ = false;
  bool is_first_ = true;
  bool holds_line_break_ = false;
  Place place_ = Place::undecided;
  std::string held_;
  JsonScanner scanner_;
};

}  // namespace lockstep::chat
