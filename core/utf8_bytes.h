#pragma once

#include <algorithm>
#include <string>
#include <string_view>

namespace lockstep::utf8 {

inline bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }

/// How many characters start in `text`.
inline size_t length(std::string_view text) {
  return text.size() - std::ranges::count_if(text, is_continuation);
}

/// Changes only A to Z, whatever the locale.
inline std::string lower_ascii(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

}  // namespace lockstep::utf8
