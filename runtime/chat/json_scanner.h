#pragma once

#include <string>
#include <string_view>

#include "runtime/calls/markers.h"

namespace lockstep::chat {

/// Appends some text as it stands within a JSON string.
void append_escaped(std::string_view text, std::string& json);

/// JSON's word for a word of JSON's or of Python's. Empty for any other.
std::string_view json_word(std::string_view word);

/// Follows an object, a list or a string a byte at a time, and gives it as JSON. What is JSON
/// already stays as it was written. Python's words and quotes are put right, and so is a line break
/// in a string. The finer points of JSON are left to a real parser.
class JsonScanner {
 public:
  enum class Step {
    more,
    end,
    broken,  ///< The byte is not taken.
  };

  /// With a `quote`, strings stand raw between two of them, and keys may be bare.
  explicit JsonScanner(std::string_view quote = {}) : quote_(quote), finder_(quote) {}

  Step push(char c, std::string& json);

 private:
  enum class Place { between, string, opening_quote, raw_string, bare_key };

  Step take_between(char c, std::string& json);
  Step take_in_string(char c, std::string& json);
  Step take_raw(char c, std::string& json);
  Step ended() const { return brackets_.empty() ? Step::end : Step::more; }

  std::string_view quote_;
  MarkerFinder finder_;
  Place place_ = Place::between;
  std::string brackets_;  ///< Those that are open.
  std::string word_;
  char closing_quote_ = '"';
  bool escaped_ = false;
  bool in_number_ = false;
  bool key_is_due_ = false;
};

}  // namespace lockstep::chat
