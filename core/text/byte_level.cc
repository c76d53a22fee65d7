#include "core/text/byte_level.h"

#include <fmt/core.h>

#include <array>
#include <charconv>
#include <cstdint>

#include "core/text/utf8.h"

namespace lockstep::text {
namespace {

/// Printable Latin-1 stands for itself. The other 68 bytes take the codes from 256 up, in order.
constexpr auto code_of_byte = [] {
  std::array<uint16_t, 256> codes{};
  uint16_t spare = 256;
  for (uint16_t byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    codes[byte] = printable ? byte : spare++;
  }
  return codes;
}();

constexpr auto byte_of_code = [] {
  std::array<int16_t, 256 + 68> bytes{};
  bytes.fill(-1);
  for (int16_t byte = 0; byte < 256; ++byte) bytes[code_of_byte[byte]] = byte;
  return bytes;
}();

}  // namespace

std::string to_byte_level(std::string_view bytes) {
  std::string text;
  for (const char byte : bytes) {
    const uint16_t code = code_of_byte[static_cast<unsigned char>(byte)];
    if (code >= 0x80) text += static_cast<char>(0xC0 | code >> 6);
    text += static_cast<char>(code >= 0x80 ? 0x80 | (code & 0x3F) : code);
  }
  return text;
}

std::string from_byte_level(std::string_view token) {
  std::string bytes;
  for (std::string_view rest = token; !rest.empty();) {
    const utf8::Character character = utf8::first(rest);
    if (character.code >= byte_of_code.size() || byte_of_code[character.code] < 0) {
      return std::string(token);
    }
    bytes += static_cast<char>(byte_of_code[character.code]);
    rest.remove_prefix(character.size);
  }
  return bytes;
}

std::string to_fallback_token(unsigned char byte) { return fmt::format("<0x{:02X}>", byte); }

std::optional<char> from_fallback_token(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return std::nullopt;
  uint8_t byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return std::nullopt;
  return static_cast<char>(byte);
}

std::optional<std::string> from_base64(std::string_view text) {
  constexpr auto values = [] {
    constexpr std::string_view digits =
        "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    std::array<int, 256> table{};
    table.fill(-1);
    for (int value = 0; value < 64; ++value) table[digits[value]] = value;
    return table;
  }();

  std::string bytes;
  uint32_t bits = 0;
  int count = 0;
  for (const unsigned char digit : text) {
    if (digit == '=') break;
    if (values[digit] < 0) return std::nullopt;
    bits = bits << 6 | values[digit];
    count += 6;
    if (count >= 8) bytes += static_cast<char>(bits >> (count -= 8));
  }
  return bytes;
}

}  // namespace lockstep::text
