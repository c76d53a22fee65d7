#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "core/utf8_bytes.h"

namespace lockstep::utf8 {

inline constexpr std::string_view replacement = "\xEF\xBF\xBD";

/// What some bytes start with.
struct Character {
  enum class State { whole, unfinished, invalid };

  char32_t code = 0;
  /// When it is not whole, the bytes that one U+FFFD stands for. Never zero.
  size_t size = 1;
  State state = State::whole;
};

Character first_multibyte(std::string_view bytes);

/// `bytes` must not be empty.
inline Character first(std::string_view bytes) {
  const auto lead = static_cast<unsigned char>(bytes.front());
  return lead < 0x80 ? Character{.code = lead} : first_multibyte(bytes);
}

/// `text` must be valid and not empty.
Character last(std::string_view text);

/// Calls `visit(code, bytes)` for each character.
template <typename Visit>
void for_each(std::string_view text, Visit&& visit) {
  while (!text.empty()) {
    const Character character = first(text);
    visit(character.code, text.substr(0, character.size));
    text.remove_prefix(character.size);
  }
}

/// The size of the longest prefix that is made of whole characters.
size_t valid_size(std::string_view bytes);
/// The size of the character that `bytes` leaves unfinished, or zero.
size_t unfinished_size(std::string_view bytes);
/// Rejects bytes that are not UTF-8, naming them `what`.
void require_valid(std::string_view bytes, std::string_view what);
/// Puts U+FFFD in place of whatever is not UTF-8.
std::string repaired(std::string_view bytes);

void append(std::string& text, char32_t code);

/// Unicode's White_Space property.
bool is_space(char32_t code);
std::string to_lower(std::string_view text);
std::string to_upper(std::string_view text);

template <typename Predicate>
std::string_view strip_left(std::string_view text, const Predicate& unwanted) {
  while (!text.empty() && unwanted(first(text).code)) text.remove_prefix(first(text).size);
  return text;
}

template <typename Predicate>
std::string_view strip_right(std::string_view text, const Predicate& unwanted) {
  while (!text.empty() && unwanted(last(text).code)) text.remove_suffix(last(text).size);
  return text;
}

}  // namespace lockstep::utf8
