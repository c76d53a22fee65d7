#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/fields.h"

namespace lockstep::text {

/// SentencePiece's precompiled normaliser: a trie that leads from characters to replacements.
class CharacterMap {
 public:
  /// From its base64 form.
  explicit CharacterMap(const Config& setting);

  std::string operator()(std::string_view text) const;

 private:
  void add_grapheme(std::string_view grapheme, std::string& result) const;
  /// The replacement for the shortest key that `text` starts with.
  std::optional<std::string_view> find(std::string_view text) const;

  std::vector<uint32_t> trie_;  ///< A double array, in the layout of darts-clone.
  std::string replacements_;    ///< Each ends with a zero byte.
};

}  // namespace lockstep::text
