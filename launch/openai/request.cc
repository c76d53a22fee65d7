#include "launch/openai/request.h"

#include <lockstep/engine.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <nlohmann/json.hpp>

#include "core/fail.h"
#include "launch/openai/answer_form.h"
#include "launch/openai/reply.h"
#include "launch/openai/reply_budget.h"

namespace lockstep::openai {
namespace {

constexpr int kDefaultCompletionTokens = 16;

/// The fields of OpenAI, vLLM and other servers that we lack, each with the values that ask for
/// nothing.
constexpr std::string_view kUnsupportedFields = R"({
  "functions": [[]], "function_call": ["none", "auto"], "structural_tag": [],
  "guided_json": [], "guided_regex": [], "guided_choice": [],
  "grammar": [""], "json_schema": [], "regex": [""], "ebnf": [""],
  "use_beam_search": [false], "num_beams": [1], "length_penalty": [1], "early_stopping": [false],
  "typical_p": [1], "logits_processors": [[]], "repetition_detection": [], "vllm_xargs": [{}],
  "bad_words_ids": [[]], "suppress_tokens": [[]], "suffix": [""], "prompt_embeds": [],
  "logprob_token_ids": [[]], "return_prompt_text": [false],
  "chat_template": [], "documents": [[]], "kv_transfer_params": [{}], "ec_transfer_params": [{}],
  "modalities": [["text"]], "audio": [], "web_search_options": []
})";

/// What `transformers` and other servers call fields that we have.
constexpr auto kOtherNames = std::to_array<std::pair<const char*, const char*>>({
    {"max_output_tokens", "max_tokens"},
    {"n_predict", "max_tokens"},
    {"num_predict", "max_tokens"},
    {"num_return_sequences", "n"},
    {"repeat_penalty", "repetition_penalty"},
    {"stop_sequences", "stop"},
    {"stop_strings", "stop"},
});

/// The first that is there counts.
constexpr std::array kMaxTokensNames = {"max_completion_tokens", "max_tokens", "max_new_tokens"};

/// What only a chat can do.
constexpr std::string_view kChatFields =
    R"({"tools": [[]], "tool_choice": ["none", "auto"], "reasoning_effort": []})";

template <typename T>
void overlay(T& setting, const std::optional<T>& given) {
  if (given) setting = *given;
}

std::map<TokenId, float> read_logit_bias(const Fields& biases) {
  std::map<TokenId, float> result;
  for (const auto& [key, value] : biases.members()) {
    TokenId token = 0;
    const char* end = key.data() + key.size();
    const auto [stop, error] = std::from_chars(key.data(), end, token);
    if (error != std::errc() || stop != end) {
      reject_field("logit_bias", "logit_bias has the key {}, which is not a token id",
                   describe(key));
    }
    if (value) result[token] = Fields::of(value.json(), biases.name()).as<float>();
  }
  return result;
}

SamplingParams read_sampling(const Fields& body, SamplingParams sampling) {
  overlay(sampling.n, body.get<int>("n"));
  overlay(sampling.min_tokens, body.get<int>("min_new_tokens"));
  overlay(sampling.min_tokens, body.get<int>("min_tokens"));
  std::optional<int> limit;
  for (const char* name : kMaxTokensNames) {
    if (const std::optional<int> given = body.get<int>(name); !limit) limit = given;
  }
  // The model's own limit gives way to `min_tokens`.
  if (sampling.max_tokens)
    sampling.max_tokens = std::max(*sampling.max_tokens, sampling.min_tokens);
  if (limit) sampling.max_tokens = limit;

  if (body.get<bool>("do_sample") == true && sampling.temperature == 0) sampling.temperature = 1;
  overlay(sampling.temperature, body.get<float>("temperature"));
  if (body.get<bool>("do_sample") == false) sampling.temperature = 0;
  overlay(sampling.top_k, body.get<int>("top_k"));
  overlay(sampling.top_p, body.get<float>("top_p"));
  overlay(sampling.min_p, body.get<float>("min_p"));
  sampling.seed = body.get<uint64_t>("seed");

  overlay(sampling.presence_penalty, body.get<float>("presence_penalty"));
  overlay(sampling.frequency_penalty, body.get<float>("frequency_penalty"));
  overlay(sampling.repetition_penalty, body.get<float>("repetition_penalty"));
  sampling.no_repeat_ngram_size = body.get<int>("no_repeat_ngram_size");
  if (const Fields biases = body["logit_bias"]) sampling.logit_bias = read_logit_bias(biases);

  if (body.find("stop")) sampling.stop = body.texts("stop");
  if (const Fields ids = body["stop_token_ids"]) sampling.stop_token_ids = ids.as_token_ids();
  overlay(sampling.include_stop_str_in_output, body.get<bool>("include_stop_str_in_output"));
  if (const Fields ids = body["allowed_token_ids"]) {
    sampling.allowed_token_ids = ids.as_token_ids();
    if (sampling.allowed_token_ids.empty()) ids.must_be("a list of at least one token id");
  }
  sampling.bad_words = body.texts("bad_words");
  sampling.thinking_token_budget = body.get<int>("thinking_token_budget");
  overlay(sampling.routed_experts_prompt_start, body.get<int>("routed_experts_prompt_start"));
  overlay(sampling.ignore_eos, body.get<bool>("ignore_eos"));
  overlay(sampling.skip_special_tokens, body.get<bool>("skip_special_tokens"));
  sampling.structured_outputs = read_answer_form(body);
  return sampling;
}

std::optional<int> read_logprobs(const Fields& body, Route route) {
  if (route == Route::completions) {
    // Clients that serve both routes send chat's flag here too.
    const Json* given = body.find("logprobs");
    if (!given || *given == false) return std::nullopt;
    return *given == true ? body.get<int>("top_logprobs").value_or(1) : body.get<int>("logprobs");
  }
  const int top = body.get<int>("top_logprobs").value_or(0);
  if (body.flag("logprobs", false)) return top;
  if (top != 0) reject_field("top_logprobs", "top_logprobs is {}, so logprobs must be true", top);
  return std::nullopt;
}

void read_reply_shape(const Fields& body, ParsedRequest& request) {
  overlay(request.stream, body.get<bool>("stream"));
  const Fields options = body["stream_options"];
  overlay(request.include_usage, options.get<bool>("include_usage"));
  overlay(request.continuous_usage, body.get<bool>("continuous_usage_stats"));
  overlay(request.continuous_usage, options.get<bool>("continuous_usage_stats"));
  overlay(request.echo, body.get<bool>("echo"));
  overlay(request.include_reasoning, body.get<bool>("include_reasoning"));
  overlay(request.return_token_ids, body.get<bool>("return_token_ids"));
  overlay(request.tokens_as_ids, body.get<bool>("return_tokens_as_token_ids"));

  SamplingParams& sampling = request.sampling;
  sampling.logprobs = read_logprobs(body, request.route);
  sampling.prompt_logprobs = request.prompt_logprobs = body.get<int>("prompt_logprobs");
  if (request.prompt_logprobs.value_or(0) < 0) {
    reject_type("prompt_logprobs", *request.prompt_logprobs, "0 or more");
  }
  if (request.echo && request.route == Route::completions) {
    sampling.prompt_logprobs = std::max(sampling.prompt_logprobs, sampling.logprobs);
  }
}

/// The field of the body that stands behind one that the engine names.
std::string field_behind(const std::string& param, Route route, const Fields& body) {
  for (const char* name : kMaxTokensNames) {
    if (param == "max_tokens" && body.find(name)) return name;
  }
  if (param == "resume") return "resume_token_ids";
  if (param == "prompt_logprobs" && !body.find(param)) return "logprobs";
  if (route == Route::chat && param == "prompt") return "messages";
  if (route == Route::chat && param == "logprobs") return "top_logprobs";
  return param;
}

void check_consistency(const Fields& body, const ParsedRequest& request) {
  const SamplingParams& sampling = request.sampling;
  if (sampling.max_tokens == 0 && !request.echo && !request.prompt_logprobs) {
    const std::string field = field_behind("max_tokens", request.route, body);
    reject_field(field, "{} is 0, which leaves nothing to return; raise it, or set echo", field);
  }
  if (const Json* resume = body.find("resume_token_ids");
      resume && !resume->empty() && (request.echo || request.prompt_logprobs)) {
    reject_field("resume_token_ids",
                 "resume_token_ids goes on after the prompt; leave out echo and prompt_logprobs");
  }
  if (const auto best_of = body.get<int>("best_of"); best_of > 1 && best_of != sampling.n) {
    reject_field("best_of", "best_of is {}, but only a value equal to n is supported", *best_of);
  }
}

/// Each prompt gets its own copy of the settings, and each choice of `logit_bias`, so a small body
/// could ask for gigabytes.
void check_copies(const ParsedRequest& request, size_t choices) {
  constexpr size_t kMaxBytes = size_t{64} << 20;
  constexpr size_t kEntryBytes = 48;
  const SamplingParams& sampling = request.sampling;
  const StructuredOutputs& form = sampling.structured_outputs;
  size_t bytes =
      request.cache_salt.size() + form.json.size() + form.regex.size() + form.grammar.size();
  for (const std::string& text : sampling.stop) bytes += kEntryBytes + text.size();
  for (const std::string& text : form.choice) bytes += kEntryBytes + text.size();
  // Words are also tokenized for each prompt, twice.
  for (const std::string& text : sampling.bad_words) bytes += 16 * (kEntryBytes + text.size());
  bytes += sizeof(TokenId) * sampling.allowed_token_ids.size();
  const size_t entries = sampling.logit_bias.size() + sampling.stop_token_ids.size();
  if (bytes * (request.prompts.size() - 1) + entries * kEntryBytes * (choices - 1) > kMaxBytes) {
    const std::string field = request.prompts.size() > 1 ? "prompt" : "n";
    reject_field(
        field,
        "{} asks for {} choices, too many for so large a logit_bias, stop, "
        "stop_token_ids, allowed_token_ids, bad_words, schema or cache_salt; split the request",
        field, choices);
  }
}

/// Each choice keeps its own copy of the prompt.
void check_choices_of_prompts(const ParsedRequest& request) {
  const size_t n = std::max(request.sampling.n, 1);
  constexpr size_t kMaxTokens = size_t{1} << 26;
  size_t tokens = 0;
  for (const Prompt& prompt : request.prompts) tokens += prompt.tokens.size() * n;
  if (tokens <= kMaxTokens) return;
  reject_field("n", "the prompts of all choices have {} tokens, but the limit is {}; lower n",
               tokens, kMaxTokens);
}

void check_size(const ParsedRequest& request) {
  constexpr size_t kMaxChoices = 16384;
  const size_t n = std::max(request.sampling.n, 1);
  const size_t choices = n * request.prompts.size();
  if (choices > kMaxChoices && request.prompts.size() > 1) {
    reject_field("n",
                 "n is {} for each of {} prompts, but the limit is {} choices; split the request",
                 n, request.prompts.size(), kMaxChoices);
  }
  check_copies(request, choices);
}

/// The default gives way to a prompt that nearly fills the context or the pool, and to
/// `min_tokens`.
int default_max_tokens(const Model& model, const ParsedRequest& request) {
  size_t longest = 0;
  for (const Prompt& prompt : request.prompts) longest = std::max(longest, prompt.tokens.size());
  const int room = model.room_to_answer(longest);
  const bool nearly_full = room > 0 && room < kDefaultCompletionTokens;
  return std::max(nearly_full ? room : kDefaultCompletionTokens, request.sampling.min_tokens);
}

PreparedChat prepare_chat(const Model& model, const Fields& body, SamplingParams sampling) {
  try {
    return read_conversation(model, body, std::move(sampling));
  } catch (const Error& error) {
    if (error.param() != "structured_outputs") throw;
    throw_as_sent(error, Route::chat, body);
  }
}

}  // namespace

std::optional<LoraInfo> check_model(const Model& model, const Fields& body) {
  const std::string name = body.text("model");
  if (name.empty() || name == model.info.name) return std::nullopt;
  if (std::ranges::count(model.info.aliases, name) > 0) return std::nullopt;
  for (LoraInfo& lora : model.loras ? model.loras() : std::vector<LoraInfo>()) {
    if (lora.name == name) return std::move(lora);
  }
  throw Refusal(404, "model_not_found",
                fmt::format("the model {} is not served here; ask for {}{}, or leave model out",
                            describe(name), to_text(model.info.name),
                            model.info.max_loras > 0 ? " or an adapter that /v1/models lists" : ""),
                "model");
}

void refuse_fields(const Fields& body, const Json& table, std::string_view where) {
  for (const auto& [name, neutral] : table.get_ref<const Json::object_t&>()) {
    const Json* value = body.find(name);
    if (!value || std::find(neutral.begin(), neutral.end(), *value) != neutral.end()) continue;
    reject_field(name, "{} is {}, which is not supported{}; leave it out{}", name, describe(*value),
                 where, neutral.empty() ? "" : ", or send " + to_text(neutral.front()));
  }
}

void check_unsupported(const Fields& body, Route route) {
  static const Json everywhere = parse_json(kUnsupportedFields, "a table of fields");
  static const Json chat_only = parse_json(kChatFields, "a table of fields");
  refuse_fields(body, everywhere, "");
  if (route != Route::chat) refuse_fields(body, chat_only, " outside a chat");
  for (const auto& [other, ours] : kOtherNames) {
    // Clients of several servers send both.
    if (!body.find(other) || body.find(ours)) continue;
    reject_field(other, "{} is not a field here; send {} in its place", other, ours);
  }
}

void throw_as_sent(const Error& error, Route route, const Fields& body) {
  // It was unloaded after the body was read.
  if (dynamic_cast<const UnknownLoraError*>(&error))
    throw Refusal(404, "model_not_found", error.what(), "model");
  std::string message = error.what();
  const std::string field = error.param() == "structured_outputs"
                                ? field_behind_form(body, message)
                                : field_behind(error.param(), route, body);
  if (error.param() == "structured_outputs" || error.param() == "resume") {
    if (message.starts_with(error.param())) message.replace(0, error.param().size(), field);
  }
  if (dynamic_cast<const ContextLengthError*>(&error)) throw ContextLengthError(message, field);
  throw Error(error.code(), message, field);
}

bool ParsedRequest::constrained() const {
  const StructuredOutputs& form = sampling.structured_outputs;
  return !form.json.empty() || form.json_object || !form.regex.empty() || !form.choice.empty() ||
         !form.grammar.empty();
}

ParsedRequest parse_request(const Model& model, Route route, const Fields& body) {
  const std::optional<LoraInfo> lora = check_model(model, body);
  check_unsupported(body, route);
  ParsedRequest request{.route = route,
                        .sampling = read_sampling(body, model.info.default_sampling),
                        .priority = body.get<int>("priority").value_or(0),
                        .cache_salt = body.text("cache_salt")};
  request.model = lora ? lora->name : model.info.name;
  if (lora) request.lora.name = lora->name;
  read_reply_shape(body, request);
  check_consistency(body, request);
  // Without a tokenizer the ids are all the answer that there is.
  if (!model.tokenizer) request.return_token_ids = true;

  if (route == Route::chat) {
    PreparedChat chat = prepare_chat(model, body, std::move(request.sampling));
    request.prompts.push_back({.tokens = std::move(chat.request.prompt)});
    request.sampling = std::move(chat.request.sampling);
    request.parser = chat.parser;
  } else {
    request.prompts = read_prompts(model, body);
  }
  check_size(request);
  truncate_prompts(
      model, body,
      request.sampling.max_tokens.value_or(route == Route::chat ? 1 : kDefaultCompletionTokens),
      request.prompts);
  if (route == Route::chat && request.echo) request.prompts.back().echo_text = read_chat_echo(body);
  read_resume(body, request.sampling.n, request.prompts);
  if (route == Route::completions && !request.sampling.max_tokens) {
    request.sampling.max_tokens = default_max_tokens(model, request);
  }
  // The engine refuses that, and in better words.
  if (request.sampling.n > SamplingParams::kMostChoices) return request;
  check_choices_of_prompts(request);
  check_reply_size(request, model.info.max_model_len);
  return request;
}

}  // namespace lockstep::openai
