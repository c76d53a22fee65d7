#pragma once

#include <fmt/core.h>
#include <xxhash.h>

#include <charconv>
#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace lockstep::batch {

/// A 128-bit XXH3 hash. Batch output files store these, so the function can never change.
struct Digest {
  uint64_t high = 0;
  uint64_t low = 0;

  static Digest of(std::string_view text) {
    const XXH128_hash_t hash = XXH3_128bits(text.data(), text.size());
    return {hash.high64, hash.low64};
  }

  static std::optional<Digest> from_hex(std::string_view text) {
    if (text.size() != 32) return std::nullopt;
    const auto read = [](const char* digits, uint64_t& half) {
      return std::from_chars(digits, digits + 16, half, 16).ptr == digits + 16;
    };
    Digest digest;
    if (!read(&text[0], digest.high) || !read(&text[16], digest.low)) return std::nullopt;
    return digest;
  }

  std::string hex() const { return fmt::format("{:016x}{:016x}", high, low); }
  auto operator<=>(const Digest&) const = default;
};

}  // namespace lockstep::batch
