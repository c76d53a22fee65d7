#include "core/text/detokenizer.h"

#include "core/fail.h"
#include "core/text/folder_tokenizer.h"

namespace lockstep {
namespace {

/// Enough of a prompt to tell that the text has begun, and to hold an unfinished character.
constexpr int context_tokens = 8;

const text::Pipeline& pipeline_of(const Tokenizer& tokenizer) {
  const auto* loaded = dynamic_cast<const text::FolderTokenizer*>(&tokenizer);
  if (!loaded) fail("a Detokenizer needs a tokenizer from load_tokenizer");
  return loaded->pipeline();
}

}  // namespace

Detokenizer::Detokenizer(const Tokenizer& tokenizer, std::span<const TokenId> prompt,
                         bool skip_special_tokens)
    : pipeline_(&pipeline_of(tokenizer)),
      stream_(pipeline_->decoder()),
      skip_special_tokens_(skip_special_tokens) {
  size_t start = prompt.size();
  for (int seen = 0; start > 0 && seen < context_tokens;) {
    if (pipeline_->spelling(prompt[--start], skip_special_tokens)) ++seen;
  }
  for (const TokenId token : prompt.subspan(start)) push(token);
  stream_.forget();
}

std::string Detokenizer::push(TokenId token, bool show) {
  if (const auto spelling = pipeline_->spelling(token, skip_special_tokens_ && !show)) {
    stream_.push(*spelling);
  }
  return stream_.take();
}

std::string Detokenizer::finish() {
  stream_.finish();
  return stream_.take();
}

}  // namespace lockstep
