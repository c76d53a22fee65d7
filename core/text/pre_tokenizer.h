#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "core/fields.h"

namespace lockstep::text {

/// Part of a text on its way to the model.
struct Piece {
  std::string_view text;
  bool starts_input = false;

  Piece slice(size_t begin, size_t end) const {
    return {text.substr(begin, end - begin), starts_input && begin == 0};
  }
};

using OnPiece = std::function<void(Piece)>;

/// Cuts a text into words, which no token spans.
class PreTokenizer {
 public:
  /// From the `pre_tokenizer` of tokenizer.json, which may be null.
  explicit PreTokenizer(const Config& setting) { add(setting); }

  /// No word is empty.
  void split(Piece piece, const OnPiece& on_word) const;

 private:
  /// What all the steps have been given of one text.
  struct Tally {
    size_t bytes = 0;
    size_t limit = 0;
  };

  void add(const Config& setting);
  void add_byte_level(const Config& setting);
  void add_metaspace(const Config& setting);
  void run(size_t step, Piece piece, const OnPiece& on_word, Tally& tally) const;

  std::vector<std::function<void(Piece, const OnPiece&)>> steps_;
};

}  // namespace lockstep::text
