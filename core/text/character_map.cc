#include "core/text/character_map.h"

#include <utf8proc.h>

#include <cstring>

#include "core/text/byte_level.h"
#include "core/text/growth.h"
#include "core/text/utf8.h"

namespace lockstep::text {
namespace {

uint32_t little_endian_word(std::string_view bytes, size_t at) {
  uint32_t word = 0;
  for (size_t i = 4; i-- > 0;) word = word << 8 | static_cast<unsigned char>(bytes[at + i]);
  return word;
}

// The fields of a unit of the trie. The top bit marks a unit that holds a value.
uint32_t label_of(uint32_t unit) { return unit & 0x800000FF; }
uint32_t value_of(uint32_t unit) { return unit & 0x7FFFFFFF; }
bool ends_key(uint32_t unit) { return (unit & 0x100) != 0; }
uint32_t children_of(uint32_t unit) { return (unit >> 10) << (unit & 0x200 ? 8 : 0); }

}  // namespace

CharacterMap::CharacterMap(const Config& setting) {
  const std::optional<std::string> decoded = from_base64(setting.as_text());
  if (!decoded) setting.complain("is not base64");
  const std::string& bytes = *decoded;
  const size_t trie_bytes = bytes.size() < 4 ? 0 : little_endian_word(bytes, 0);
  if (trie_bytes == 0 || trie_bytes % 4 != 0 || trie_bytes > bytes.size() - 4) {
    setting.complain("is cut short or damaged");
  }
  for (size_t at = 4; at < 4 + trie_bytes; at += 4) trie_.push_back(little_endian_word(bytes, at));
  replacements_ = bytes.substr(4 + trie_bytes);
  if (utf8::valid_size(replacements_) < replacements_.size()) setting.complain("is damaged");
  for (size_t at = 0; at < replacements_.size();) {
    const size_t size = std::strlen(&replacements_[at]);
    if (size > largest_from(0)) setting.complain("has a replacement that is too long");
    at += size + 1;
  }
}

std::string CharacterMap::operator()(std::string_view text) const {
  std::string result;
  size_t begin = 0;
  size_t end = 0;
  utf8proc_int32_t previous = 0;
  utf8proc_int32_t state = 0;
  utf8::for_each(text, [&](char32_t character, std::string_view bytes) {
    const auto code = static_cast<utf8proc_int32_t>(character);
    if (end > 0 && utf8proc_grapheme_break_stateful(previous, code, &state)) {
      add_grapheme(text.substr(begin, end - begin), result);
      begin = end;
    }
    previous = code;
    end += bytes.size();
  });
  add_grapheme(text.substr(begin), result);
  return result;
}

/// This follows `tokenizers` and not SentencePiece: any key that starts a short grapheme replaces
/// all of it, and a longer grapheme goes character by character.
void CharacterMap::add_grapheme(std::string_view grapheme, std::string& result) const {
  constexpr size_t short_grapheme = 5;
  if (const auto whole = grapheme.size() <= short_grapheme ? find(grapheme) : std::nullopt) {
    result += *whole;
    return;
  }
  utf8::for_each(grapheme,
                 [&](char32_t, std::string_view bytes) { result += find(bytes).value_or(bytes); });
}

std::optional<std::string_view> CharacterMap::find(std::string_view text) const {
  size_t node = children_of(trie_[0]);
  for (const unsigned char byte : text) {
    node ^= byte;
    if (byte == 0 || node >= trie_.size() || label_of(trie_[node]) != byte) break;
    const uint32_t unit = trie_[node];
    node ^= children_of(unit);
    if (!ends_key(unit)) continue;
    const size_t at = node < trie_.size() ? value_of(trie_[node]) : replacements_.size();
    if (at >= replacements_.size() || utf8::is_continuation(replacements_[at])) break;
    return replacements_.c_str() + at;
  }
  return std::nullopt;
}

}  // namespace lockstep::text
