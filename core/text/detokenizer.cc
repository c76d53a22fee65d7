#include "core/text/detokenizer.h"

#include "core/fail.h"
#include "core/text/folder_tokenizer.h"

namespace lockstep {
namespace {

/// Enough of a prompt to tell that the text has begun, and to hold an unfinished character.
constexpr int context_tokens = 8;

}  // namespace

const text::Pipeline& text::pipeline_of(const Tokenizer& tokenizer) {
  const auto* loaded = dynamic_cast<const text::FolderTokenizer*>(&tokenizer);
  if (!loaded) fail("a Detokenizer needs a tokenizer from load_tokenizer");
  return loaded->pipeline();
}

Detokenizer::Detokenizer(const Tokenizer& tokenizer, std::span<const TokenId> prompt,
                         bool skip_special_tokens, bool verbatim)
    : pipeline_(&text::pipeline_of(tokenizer)),
      stream_(pipeline_->decoder(verbatim)),
      skip_special_tokens_(skip_special_tokens) {
  size_t start = prompt.size();
  for (int seen = 0; start > 0 && seen < context_tokens;) {
    if (pipeline_->spelling(prompt[--start], skip_special_tokens && !verbatim)) ++seen;
  }
  for (const TokenId token : prompt.subspan(start)) push(token, /*show=*/verbatim);
  stream_.forget();
}

std::string Detokenizer::push(TokenId token, bool show) {
  if (const auto spelling = pipeline_->spelling(token, skip_special_tokens_ && !show)) {
    stream_.push(*spelling);
  }
  return stream_.take();
}

bool Detokenizer::skips(TokenId token) const {
  return !pipeline_->spelling(token, skip_special_tokens_);
}

std::string Detokenizer::finish() {
  stream_.finish();
  return stream_.take();
}

}  // namespace lockstep
