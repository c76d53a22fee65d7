#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/fields.h"
#include "core/text/pattern.h"

namespace lockstep::text {

/// The steps that turn tokens, as the vocabulary spells them, into text.
class Decoder {
 public:
  /// From the `decoder` of tokenizer.json, which may be null.
  explicit Decoder(const Config& setting);

  /// Adds `clean_up_tokenization_spaces`, which closes up English punctuation and contractions.
  void clean_up_spaces();

  /// What a token adds in the middle of a text.
  std::string bytes_of(std::string_view token) const;

 private:
  friend class DecoderStream;

  struct Step {
    enum class Kind {
      replace,         ///< `pattern` becomes `text`.
      metaspace,       ///< The same, except that the first token just loses it.
      replace_across,  ///< The same as `replace`, for a literal that may span tokens.
      strip_token,     ///< Each token loses up to `left` and `right` copies of `text`.
      strip_start,     ///< The whole text loses up to `left` copies of `text`.
      separate,        ///< `text` goes between tokens.
      byte_level,      ///< Tokens spell bytes.
      byte_fallback,   ///< Some tokens each stand for a byte.
    };

    /// What a step with no memory makes of a token that is not the first.
    std::string apply(std::string_view token) const;

    Kind kind;
    Pattern pattern;
    std::string text;
    int left = 0;
    int right = 0;
  };

  void add(const Config& setting);
  Step make_step(const Config& setting) const;

  std::vector<Step> steps_;
  bool fused_ = false;  ///< The steps so far have joined the tokens into one.
};

/// One text being decoded. Whole texts and streams both come through here, so they cannot differ.
class DecoderStream {
 public:
  explicit DecoderStream(const Decoder& decoder);

  void push(std::string_view token) { feed(0, token); }
  /// Gives up all that is held back.
  void finish();
  /// Drops the text so far. Later tokens go on from it, and may finish its last character.
  void forget();

  /// The text that no later token can change, and that has not yet been taken.
  std::string take();
  /// A run of byte tokens that is valid so far, which one bad byte would turn into U+FFFDs.
  std::string_view held() const;

 private:
  struct State {
    std::string bytes;     ///< Held back.
    size_t valid = 0;      ///< How many of them make whole characters.
    size_t forgotten = 0;  ///< How many of them came before `forget`.
    int stripped = 0;
    bool started = false;
  };

  void feed(size_t step, std::string_view token);
  void strip_leading(size_t step, std::string_view text);
  void replace_spanning(size_t step, std::string_view text);
  void hold_byte(size_t step, char byte);
  /// Passes on the bytes that a step holds, but for the last `keep`.
  void release(size_t step, size_t keep);

  const std::vector<Decoder::Step>* steps_;
  std::vector<State> states_;
  std::string text_;
};

}  // namespace lockstep::text
