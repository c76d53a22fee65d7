#include "core/text/utf8.h"

#include <utf8proc.h>

#include <algorithm>

#include "core/fail.h"

namespace lockstep::utf8 {

using State = Character::State;

Character first_multibyte(std::string_view bytes) {
  const auto lead = static_cast<unsigned char>(bytes.front());
  if (lead < 0xC2 || lead > 0xF4) return {.state = State::invalid};
  const size_t size = 2 + (lead >= 0xE0) + (lead >= 0xF0);

  // The second byte's range rules out overlong forms, surrogates and codes beyond U+10FFFF.
  unsigned low = 0x80;
  unsigned high = 0xBF;
  if (lead == 0xE0) low = 0xA0;
  if (lead == 0xF0) low = 0x90;
  if (lead == 0xED) high = 0x9F;
  if (lead == 0xF4) high = 0x8F;

  char32_t code = lead & (0x7F >> size);
  for (size_t i = 1; i < size; ++i) {
    if (i == bytes.size()) return {.size = i, .state = State::unfinished};
    const auto byte = static_cast<unsigned char>(bytes[i]);
    if (byte < low || byte > high) return {.size = i, .state = State::invalid};
    code = code << 6 | (byte & 0x3F);
    low = 0x80;
    high = 0xBF;
  }
  return {.code = code, .size = size};
}

Character last(std::string_view text) {
  size_t start = text.size() - 1;
  while (start > 0 && is_continuation(text[start])) --start;
  return first(text.substr(start));
}

size_t valid_size(std::string_view bytes) {
  size_t size = 0;
  while (size < bytes.size()) {
    const Character character = first(bytes.substr(size));
    if (character.state != State::whole) break;
    size += character.size;
  }
  return size;
}

size_t unfinished_size(std::string_view bytes) {
  for (size_t size = 1; size <= std::min<size_t>(bytes.size(), 3); ++size) {
    if (first(bytes.substr(bytes.size() - size)).state == State::unfinished) return size;
  }
  return 0;
}

void require_valid(std::string_view bytes, std::string_view what) {
  if (const size_t size = valid_size(bytes); size < bytes.size()) {
    reject("{} is not valid UTF-8: byte {} is 0x{:02X}, on line {}; convert it to UTF-8", what,
           size, static_cast<unsigned char>(bytes[size]),
           std::ranges::count(bytes.substr(0, size), '\n') + 1);
  }
}

std::string repaired(std::string_view bytes) {
  std::string text;
  while (true) {
    const size_t size = valid_size(bytes);
    text += bytes.substr(0, size);
    if (size == bytes.size()) return text;
    text += replacement;
    bytes.remove_prefix(size + first(bytes.substr(size)).size);
  }
}

void append(std::string& text, char32_t code) {
  utf8proc_uint8_t bytes[4];
  const auto size = utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), bytes);
  text.append(reinterpret_cast<const char*>(bytes), size);
}

bool is_space(char32_t code) {
  if (code < 0x80) return code == ' ' || (code >= '\t' && code <= '\r');
  const auto category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  return code == 0x85 || category == UTF8PROC_CATEGORY_ZS || category == UTF8PROC_CATEGORY_ZL ||
         category == UTF8PROC_CATEGORY_ZP;
}

std::string to_lower(std::string_view text) {
  std::string lower;
  for_each(text, [&](char32_t code, std::string_view) {
    append(lower, utf8proc_tolower(static_cast<utf8proc_int32_t>(code)));
    if (code == U'İ') append(lower, U'\u0307');  // It keeps its dot.
  });
  return lower;
}

std::string to_upper(std::string_view text) {
  std::string upper;
  for_each(text, [&](char32_t code, std::string_view) {
    if (code == U'ß') {
      upper += "SS";
    } else {
      append(upper, utf8proc_toupper(static_cast<utf8proc_int32_t>(code)));
    }
  });
  return upper;
}

}  // namespace lockstep::utf8
