#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace lockstep::text {

/// Spells each byte as one printable character, as byte-level vocabularies do: a space is `Ġ`.
std::string to_byte_level(std::string_view bytes);

/// The bytes that a token spells. One with any other character, as added tokens may have, stands
/// for itself.
std::string from_byte_level(std::string_view token);

/// The token for one byte in a vocabulary with byte fallback, such as `<0x0A>`.
std::string to_fallback_token(unsigned char byte);
std::optional<char> from_fallback_token(std::string_view token);

std::optional<std::string> from_base64(std::string_view text);

}  // namespace lockstep::text
