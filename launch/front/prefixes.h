#pragma once

#include <xxhash.h>

#include <algorithm>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

// The front has no tokenizer, so it goes by a prompt's text.
namespace lockstep::front {

/// A hash of each longer and longer start of the text, which is alike only under one `salt`.
inline std::vector<uint64_t> hash_prefixes(std::string_view text, std::string_view salt) {
  constexpr size_t kStep = 64;
  std::vector<uint64_t> hashes;
  uint64_t hash = XXH3_64bits(salt.data(), salt.size());
  // The steps grow with the text, so that a megabyte has some hundreds.
  for (size_t at = 0, step = kStep; at + step <= text.size(); step = std::max(kStep, at / 64)) {
    hashes.push_back(hash = XXH3_64bits_withSeed(&text[at], step, hash));
    at += step;
  }
  return hashes;
}

/// The prefixes that one replica was sent. A new one may take an old one's place.
class PrefixTable {
 public:
  void add(std::span<const uint64_t> hashes) {
    for (const uint64_t hash : hashes) slots_[hash % kSlots] = hash;
  }

  /// How many of the hashes, from the first, it has.
  size_t match(std::span<const uint64_t> hashes) const {
    size_t count = hashes.size();
    while (count > 0 && slots_[hashes[count - 1] % kSlots] != hashes[count - 1]) --count;
    return count;
  }

  void clear() { std::ranges::fill(slots_, 0); }

 private:
  static constexpr size_t kSlots = size_t{1} << 16;

  std::vector<uint64_t> slots_ = std::vector<uint64_t>(kSlots);
};

}  // namespace lockstep::front
