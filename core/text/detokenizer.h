#pragma once

#include <lockstep/tokenizer.h>

#include <span>
#include <string>
#include <string_view>

#include "core/text/decoder.h"

namespace lockstep {
namespace text {
class Pipeline;
/// `tokenizer` must come from `load_tokenizer`.
const Pipeline& pipeline_of(const Tokenizer& tokenizer);
}  // namespace text

/// Turns a stream of tokens into text. Every piece is valid UTF-8, and the pieces join to what
/// the tokens add to the prompt's text.
class Detokenizer {
 public:
  /// `tokenizer` comes from `load_tokenizer`, and must outlive this. With `verbatim` no space is
  /// dropped, unless it is the first and there is no prompt.
  Detokenizer(const Tokenizer& tokenizer, std::span<const TokenId> prompt, bool skip_special_tokens,
              bool verbatim = false);

  /// The text that `token` settles. What a later token could change is held back: part of a
  /// character, a run of byte-fallback tokens, or a space that punctuation would close up.
  /// With `show`, this token is not skipped even if it is special.
  std::string push(TokenId token, bool show = false);
  /// Whether `push` skips this token unless it is to show it.
  bool skips(TokenId token) const;
  /// Whatever is held back, at the end of the stream.
  std::string finish();

  /// The run of byte-fallback tokens that `finish` would give now, if it is valid. Even a newline
  /// is such a run, so look for stop strings in here too.
  std::string_view held() const { return stream_.held(); }

 private:
  const text::Pipeline* pipeline_;
  text::DecoderStream stream_;
  bool skip_special_tokens_;
};

}  // namespace lockstep
