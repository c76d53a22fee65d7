#pragma once

#include <lockstep/request.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kvcache/prefix_index.h"
#include "runtime/grammar/grammar.h"
#include "runtime/scheduling/thinking_budget.h"
#include "runtime/scheduling/token_rules.h"

namespace lockstep {

/// One version of an adapter. The ranks keep it for as long as anything points to this.
struct LoraVersion {
  int32_t number = 0;  ///< What plans call it. It is above 0, and never reused.
  LoraInfo info;
};

/// A request that has been checked, with every default filled in.
struct Task {
  RequestId id = 0;             ///< Grows with the time of arrival.
  std::vector<TokenId> prompt;  ///< The decoder's.
  std::vector<TokenId> encoder_input;
  std::optional<TokenId> forced_first;
  SamplingParams sampling;
  int max_tokens = 0;
  uint64_t seed = 0;
  std::vector<TokenId> end_tokens;  ///< The request's own and the model's, sorted.
  int priority = 0;
  std::string cache_salt;   ///< All that its blocks depend on, besides their tokens.
  std::string client_salt;  ///< The request's own part of that.

  std::vector<float> embeddings;         ///< For an input of `kEmbedded`, a row for each position.
  std::vector<EmbeddingDigest> digests;  ///< Of those rows in each of the decoder's blocks.
  std::shared_ptr<const Grammar> grammar;
  int vocab_size = 0;
  std::vector<ResumedChoice> resume;

  const TokenRules* rules = nullptr;  ///< The model's, which outlive the task.
  /// Tasks that were submitted together share one client's part of the seats. This is the id of the
  /// first of them, for the others.
  std::optional<RequestId> group;
  int short_context = 0;  ///< As in `ModelInfo`.
  std::string long_salt;  ///< Stands for `cache_salt` once a sequence has outgrown that.
  std::vector<std::vector<TokenId>> bad_words;    ///< No answer has one of these runs.
  std::optional<ThinkingBudget> thinking_budget;  ///< As it stands before the first token.
  bool processed_logprobs = false;                ///< As in `ModelInfo`.
  std::shared_ptr<const LoraVersion> lora;        ///< Null for the base model.
  int routes = 0;  ///< If routed experts are returned, how many a token has in all layers.

  RequestId group_id() const { return group.value_or(id); }
  int32_t lora_number() const { return lora ? lora->number : 0; }
  bool is_long(int length) const { return short_context > 0 && length > short_context; }
  const std::string& salt(bool long_rope) const { return long_rope ? long_salt : cache_salt; }
  int no_repeat_ngram_size() const {
    return sampling.no_repeat_ngram_size.value_or(rules ? rules->no_repeat_ngram_size : 0);
  }
  /// Whether the host must know each token before it can say how to choose the next.
  bool reads_history() const {
    return grammar || no_repeat_ngram_size() > 0 || (rules && rules->reads_history) ||
           thinking_budget ||
           std::ranges::any_of(bad_words, [](const auto& run) { return run.size() > 1; });
  }
  int prompt_length() const { return static_cast<int>(prompt.size()); }
  /// How many tokens the client sent.
  int input_length() const {
    return encoder_input.empty() ? prompt_length() : static_cast<int>(encoder_input.size());
  }
  /// Whether the answer is a text of its own, and does not go on from the prompt's.
  bool begins_text() const { return !encoder_input.empty() || !embeddings.empty(); }
  std::unique_ptr<Matcher> start_matcher() const {
    return grammar->start(end_tokens, begins_text());
  }
  bool ends_with(TokenId token) const { return std::ranges::binary_search(end_tokens, token); }
  /// Whether a choice ends with `token`, its `count`th.
  FinishReason reason_after(TokenId token, int count) const {
    if (ends_with(token)) return FinishReason::stop;
    return count == max_tokens ? FinishReason::length : FinishReason::none;
  }
  /// The embeddings of the input's positions in [first, end), as far as there are any.
  std::span<const float> embeddings_of(int first, int end) const {
    const int length = input_length();
    if (embeddings.empty() || first >= length) return {};
    const size_t width = embeddings.size() / length;
    return std::span(embeddings).subspan(first * width, (std::min(end, length) - first) * width);
  }
};

}  // namespace lockstep
