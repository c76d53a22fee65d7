#pragma once

#include <lockstep/lora.h>
#include <lockstep/tokenizer.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <iterator>
#include <map>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

namespace lockstep {

/// Whether an answer starts with reasoning, which a marker such as "</think>" ends.
enum class ReasoningStart {
  answering,
  undecided,  ///< There is reasoning if the text opens with its marker, such as "<think>".
  thinking,   ///< There is reasoning, with or without that marker.
};

/// What a constraint on calls lets an answer be.
enum class CallUse {
  among_text,  ///< Anything, but each call that it opens must fit.
  one,
  one_or_more,
  one_or_answer,  ///< One call, or else JSON that fits the last of the schema's `anyOf`.
};

/// The form that an answer must have. At most one of `grammar` and the first four is set.
struct StructuredOutputs {
  std::string json;          ///< A JSON Schema, as text.
  bool json_object = false;  ///< Any JSON object.
  std::string regex;
  std::vector<std::string> choice;
  /// If set, the answer is free up to and including this text, such as "</think>".
  std::string after;
  /// If set to a format of calls, such as "hermes", `json` is the schema of a call: an object with
  /// its "name" and "arguments". The format's special tokens belong in `shown_tokens`.
  std::string calls;
  CallUse call_use = CallUse::among_text;
  /// If set to a format of reasoning, such as "qwen3", the constraint leaves the reasoning free.
  std::string reasoning;
  ReasoningStart reasoning_start = ReasoningStart::undecided;
  std::string grammar;  ///< In EBNF. Answers start at the rule named `root`.
};

/// The fields mean what they do in an OpenAI or vLLM request. Start from
/// `ModelInfo::default_sampling` to take the model's own settings.
struct SamplingParams {
  static constexpr int kMostChoices = 1024;    ///< The largest `n`.
  static constexpr int kMostTopLogprobs = 20;  ///< The largest `logprobs` and `prompt_logprobs`.

  int n = 1;
  /// Left out, the rest of the context, or of the pool if that is less. 0 only scores the prompt.
  std::optional<int> max_tokens;
  int min_tokens = 0;

  float temperature = 1;
  int top_k = 0;    ///< 0 or -1 keeps all.
  float top_p = 1;  ///< 0 keeps only the likeliest.
  float min_p = 0;
  std::optional<uint64_t> seed;

  float presence_penalty = 0;
  float frequency_penalty = 0;
  float repetition_penalty = 1;
  std::map<TokenId, float> logit_bias;

  std::vector<std::string> stop;
  std::vector<TokenId> stop_token_ids;
  bool ignore_eos = false;
  bool skip_special_tokens = true;

  /// Asks for log-probabilities, with this many of the likeliest tokens at each position.
  std::optional<int> logprobs;
  std::optional<int> prompt_logprobs;

  StructuredOutputs structured_outputs;
  /// Special tokens that stay in the text in spite of `skip_special_tokens`.
  std::vector<TokenId> shown_tokens;
  /// No run of so many tokens comes twice. 0 allows all. Left out, as the model's settings say.
  std::optional<int> no_repeat_ngram_size;
  /// `stop` applies only to what follows the reasoning.
  ReasoningStart reasoning_start = ReasoningStart::answering;

  /// Keeps the stop string, or the token that ends the choice, in the text.
  bool include_stop_str_in_output = false;
  std::vector<TokenId> allowed_token_ids;  ///< If there are any, only these are generated.
  /// The token that would complete one of these, with a space before it or not, is forbidden.
  std::vector<std::string> bad_words;
  /// After so many tokens of reasoning, the tag that ends it is written. -1 is no limit.
  std::optional<int> thinking_token_budget;
  /// The formats that say where the reasoning ends, as in `ChatParsers`. Empty goes by "</think>".
  std::string reasoning_parser;
  std::string tool_call_parser;
  /// `Output::routed_experts` leaves out so many of the prompt's positions.
  int routed_experts_prompt_start = 0;
};

struct TokenLogprob {
  TokenId token = 0;
  float logprob = 0;  ///< The model's own, unless `EngineOptions::logprobs_mode` says otherwise.
  int rank = 0;       ///< 1 for the likeliest token.
};

struct PositionLogprobs {
  TokenLogprob chosen;
  std::vector<TokenLogprob> top;  ///< Best first.
};

enum class FinishReason { none, stop, length, cancelled, error };

using RequestId = uint64_t;

/// What one choice of a request has gained since its last output.
struct Output {
  RequestId request = 0;
  int choice = 0;
  std::vector<TokenId> tokens;  ///< A token that ends the choice is here, though not in `text`.
  std::string text;             ///< Valid UTF-8. It has a stop string only if that was asked.
  std::vector<PositionLogprobs> logprobs;  ///< One for each of `tokens`, if asked for.
  /// In each choice's first output, if asked for: one for each prompt token after the first.
  std::vector<PositionLogprobs> prompt_logprobs;
  int cached_tokens = 0;  ///< Prompt tokens that came from the prefix cache.

  FinishReason finish_reason = FinishReason::none;  ///< Set in each choice's last output.
  std::optional<std::string> stop_string;           ///< Which of `stop` ended it.
  std::optional<TokenId> stop_token;                ///< Which of `stop_token_ids` ended it.
  std::string error;                                ///< Why, if the reason is `error`.
  bool last = false;                                ///< Every choice has now finished.
  /// In a resumed choice's first output: the text that its earlier tokens had given.
  std::string resumed_text;
  int reasoning_tokens = 0;  ///< How many of `tokens` are reasoning or its tags.
  /// In a choice's last output, with `enable_return_routed_experts`: [positions, routed_layers,
  /// experts_per_token], the best expert first. The positions are those of the prompt and the
  /// answer, but for the last. It is empty for a choice that was stopped before it had an output.
  std::vector<uint16_t> routed_experts;

  /// Adds the same choice's next output. The text and the lists grow, and `later` has the last
  /// word on all else.
  void append(Output later) {
    const auto prepend = [](auto& earlier, auto& to) {
      earlier.insert(earlier.end(), std::make_move_iterator(to.begin()),
                     std::make_move_iterator(to.end()));
      to = std::move(earlier);
    };
    prepend(tokens, later.tokens);
    prepend(logprobs, later.logprobs);
    prepend(prompt_logprobs, later.prompt_logprobs);
    later.text = std::move(text += later.text);
    later.resumed_text = std::move(resumed_text += later.resumed_text);
    later.reasoning_tokens += reasoning_tokens;
    later.cached_tokens = std::max(cached_tokens, later.cached_tokens);
    *this = std::move(later);
  }
};

/// What an unfinished choice had generated when it was interrupted.
struct ResumedChoice {
  int choice = 0;
  std::vector<TokenId> tokens;
};

struct Request {
  static constexpr size_t kLongestCacheSalt = 4096;

  std::vector<TokenId> prompt;
  SamplingParams sampling;
  int priority = 0;        ///< Lower runs first.
  std::string cache_salt;  ///< Requests share cached prefixes only if this is equal.
  /// Runs on the thread that runs the engine, so it should be quick. It may submit and cancel.
  /// Without it, the outputs wait for `Engine::poll`. An accepted request always gets an output
  /// with `last` set, even if the engine fails or is destroyed, unless it is extracted.
  std::function<void(Output)> on_output;

  /// In place of `prompt`: `ModelInfo::hidden_size` floats for each position, as the model's
  /// embedding layer gives them.
  std::vector<float> prompt_embeds;
  /// If not empty, only these choices run, and each goes on after its tokens. Those count as
  /// generated for `max_tokens`, penalties, stop strings and schemas, and are not output again.
  std::vector<ResumedChoice> resume;
  /// Stops the compile of its schema or pattern, so that `Engine::submit` throws `unavailable`.
  std::stop_token abandoned;
  /// Its adapter. It keeps the version that it was submitted with. One that has a path is loaded
  /// if it must be, as by `Engine::load_lora`.
  LoraRequest lora;
  /// If set, it starts only on a model with this `ModelInfo::fingerprint`. Otherwise `submit`
  /// throws `unavailable`, or if an update comes while it waits to start, it ends with an error.
  std::string fingerprint;
};

}  // namespace lockstep
