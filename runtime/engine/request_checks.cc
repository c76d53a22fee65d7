#include "runtime/engine/request_checks.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "core/fail.h"
#include "runtime/engine/request_limits.h"

namespace lockstep {
namespace {

template <typename T>
void require(const char* field, T value, bool holds, std::string_view rule) {
  if (!holds) reject_field(field, "{} is {}, but it must be {}", field, value, rule);
}

template <typename T>
void require_between(const char* field, T value, T low, T high) {
  if (!(value >= low && value <= high)) {
    reject_field(field, "{} is {}, but it must be from {} to {}", field, value, low, high);
  }
}

void require_token(const char* field, TokenId token, const ModelInfo& model) {
  if (token < 0 || token >= model.vocab_size) {
    reject_field(field, "{} has the token id {}, but the model's ids run from 0 to {}", field,
                 token, model.vocab_size - 1);
  }
}

uint64_t random_seed() {
  std::random_device device;
  return uint64_t{device()} << 32 | device();
}

}  // namespace

void check_tokens(const char* field, std::span<const TokenId> tokens, const ModelInfo& model) {
  for (const TokenId token : tokens) require_token(field, token, model);
}

size_t count_embeddings(const char* field, std::span<const float> values, const ModelInfo& model) {
  if (!values.empty() && !model.takes_embeddings) {
    reject_field(field, "this model's layers also read each token's id; give tokens in place of {}",
                 field);
  }
  if (values.size() % model.hidden_size != 0) {
    reject_field(field, "{} has {} floats, but each position needs {}, the model's hidden size",
                 field, values.size(), model.hidden_size);
  }
  return values.size() / model.hidden_size;
}

void check_finite(const char* field, std::span<const float> values) {
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
    reject_field(field, "{} has a NaN or an infinity; give finite numbers", field);
  }
}

void settle_sampling(SamplingParams& s, const ModelInfo& model) {
  require_between("n", s.n, 1, SamplingParams::kMostChoices);
  require("max_tokens", s.max_tokens.value_or(0), s.max_tokens.value_or(0) >= 0, "0 or more");
  require("min_tokens", s.min_tokens, s.min_tokens >= 0, "0 or more");
  require("temperature", s.temperature, s.temperature >= 0 && std::isfinite(s.temperature),
          "0 or more");
  require("top_k", s.top_k, s.top_k >= -1, "1 or more, or 0 or -1 for no limit");
  require_between("top_p", s.top_p, 0.0F, 1.0F);
  require_between("min_p", s.min_p, 0.0F, 1.0F);
  require_between("presence_penalty", s.presence_penalty, -2.0F, 2.0F);
  require_between("frequency_penalty", s.frequency_penalty, -2.0F, 2.0F);
  require("repetition_penalty", s.repetition_penalty,
          s.repetition_penalty > 0 && std::isfinite(s.repetition_penalty), "above 0");
  require_between("no_repeat_ngram_size", s.no_repeat_ngram_size.value_or(0), 0, kLongestNgram);
  const int most_top = std::min(SamplingParams::kMostTopLogprobs, model.vocab_size);
  require_between("logprobs", s.logprobs.value_or(0), 0, most_top);
  require_between("prompt_logprobs", s.prompt_logprobs.value_or(0), 0, most_top);
  for (const auto& [token, bias] : s.logit_bias) {
    require_token("logit_bias", token, model);
    require_between("logit_bias", bias, -100.0F, 100.0F);
  }
  check_tokens("stop_token_ids", s.stop_token_ids, model);
  check_tokens("allowed_token_ids", s.allowed_token_ids, model);
  check_tokens("shown_tokens", s.shown_tokens, model);

  // Dividing by less than this overflows float32, and the choice is the likeliest token anyway.
  if (s.temperature < 1e-5F) s.temperature = 0;
  if (s.top_p == 0) {
    s.temperature = 0;
    s.top_p = 1;
  }
  if (!s.seed) s.seed = random_seed();
}

}  // namespace lockstep
