#include "runtime/engine/text_rules.h"

#include <algorithm>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "core/fail.h"
#include "runtime/chat/reasoning_parser.h"
#include "runtime/engine/request_limits.h"

namespace lockstep {
namespace {

const Tokenizer& needed(const Tokenizer* tokenizer, const char* field) {
  if (!tokenizer) {
    reject_field(field, "{} needs a tokenizer; leave out it or --skip-tokenizer-init", field);
  }
  return *tokenizer;
}

bool in_vocabulary(std::span<const TokenId> tokens, const Task& task) {
  return !tokens.empty() && std::ranges::max(tokens) < task.vocab_size;
}

/// A chat says where its answer starts. Any other prompt shows it by how it ends.
ReasoningStart start_of(const Task& task, const Tokenizer& tokenizer) {
  constexpr size_t kTailTokens = 32;
  if (task.sampling.reasoning_start != ReasoningStart::answering) {
    return task.sampling.reasoning_start;
  }
  if (task.begins_text()) return ReasoningStart::undecided;
  const auto tail = std::span(task.prompt).last(std::min(kTailTokens, task.prompt.size()));
  std::string text = tokenizer.decode(tail, /*skip_special_tokens=*/false);
  text.erase(text.find_last_not_of(" \n") + 1);
  const std::string_view open = chat::reasoning_format_of(task.sampling).open();
  return text.ends_with(open.substr(0, open.find('\n'))) ? ReasoningStart::thinking
                                                         : ReasoningStart::undecided;
}

}  // namespace

std::vector<std::vector<TokenId>> encode_bad_words(const Task& task, const Tokenizer* tokenizer) {
  const std::vector<std::string>& words = task.sampling.bad_words;
  if (words.size() > kMostBadWords) {
    reject_field("bad_words", "bad_words has {} words; give at most {}", words.size(),
                 kMostBadWords);
  }
  std::vector<std::vector<TokenId>> runs;
  for (const std::string& word : words) {
    if (word.empty() || word.size() > kLongestBadWord) {
      reject_field("bad_words", "bad_words has a word of {} bytes; each must have from 1 to {}",
                   word.size(), kLongestBadWord);
    }
    const size_t start = word.find_first_not_of(' ');
    const std::string bare = start == std::string::npos ? word : word.substr(start);
    for (const std::string& text : {bare, " " + bare}) {
      std::vector<TokenId> run =
          needed(tokenizer, "bad_words").encode(text, /*add_special_tokens=*/false);
      // The model cannot write any other.
      if (in_vocabulary(run, task)) runs.push_back(std::move(run));
    }
  }
  return runs;
}

std::optional<ThinkingBudget> make_thinking_budget(const Task& task, const Tokenizer* tokenizer) {
  constexpr const char* kField = "thinking_token_budget";
  const chat::ReasoningFormat& format = chat::reasoning_format_of(task.sampling);
  const int tokens = task.sampling.thinking_token_budget.value_or(-1);
  if (tokens < -1) {
    reject_field(kField, "{} is {}, but it must be 0 or more, or -1 for no limit", kField, tokens);
  }
  // A constraint from the first token on leaves no place for reasoning.
  const StructuredOutputs& form = task.sampling.structured_outputs;
  if (tokens == -1 || (constrains(form) && form.after.empty() && form.reasoning.empty())) {
    return std::nullopt;
  }
  std::vector<TokenId> closing =
      needed(tokenizer, kField).encode(format.close(), /*add_special_tokens=*/false);
  if (!in_vocabulary(closing, task)) {
    reject_field(kField, "this model cannot write the tag that ends reasoning; leave out {}",
                 kField);
  }
  const chat::ReasoningSkipper start(task.sampling, start_of(task, *tokenizer));
  return ThinkingBudget(tokens, start.is_reasoning(), std::move(closing),
                        [tokenizer, reasoning = start](TokenId token) mutable {
                          std::string skipped;
                          reasoning.push(tokenizer->token_bytes(token), /*last=*/false, skipped);
                          return reasoning.is_reasoning();
                        });
}

}  // namespace lockstep
