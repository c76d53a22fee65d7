#include "runtime/c/requests.h"

#include <algorithm>

#include "core/fail.h"
#include "runtime/c/loras.h"

namespace lockstep::c {
namespace {

static_assert(static_cast<int>(FinishReason::error) == LOCKSTEP_FINISH_ERROR);

std::vector<std::string> texts(const char* const* items, size_t count, const char* name) {
  std::vector<std::string> all;
  for (const char* item : view(items, count, name)) {
    if (item == nullptr) reject_field(name, "{}[{}] is null, but must be text", name, all.size());
    all.emplace_back(item);
  }
  return all;
}

const char* const* describe(const std::vector<std::string>& texts, Store& store) {
  std::vector<const char*> pointers;
  pointers.reserve(texts.size());
  for (const std::string& text : texts) pointers.push_back(store.text(text));
  return store.array(std::move(pointers));
}

lockstep_logprob describe(const TokenLogprob& entry) {
  return {entry.token, entry.logprob, entry.rank};
}

const lockstep_tool_call* describe(const std::vector<ToolCall>& calls, Store& store) {
  std::vector<lockstep_tool_call> list;
  list.reserve(calls.size());
  for (const ToolCall& call : calls) {
    list.push_back({.size = sizeof(lockstep_tool_call),
                    .index = call.index,
                    .id = call.id.c_str(),
                    .name = call.name.c_str(),
                    .arguments = call.arguments.c_str()});
  }
  return store.list(std::move(list));
}

/// It points into `output`.
lockstep_output describe(const ParsedOutput& output, Store& store) {
  const bool called = output.called && output.finish_reason == FinishReason::stop;
  return {.size = sizeof(lockstep_output),
          .request = output.request,
          .choice = output.choice,
          .cached_tokens = output.cached_tokens,
          .tokens = output.tokens.data(),
          .token_count = output.tokens.size(),
          .text = output.text.c_str(),
          .text_length = output.text.size(),
          .reasoning = output.reasoning.c_str(),
          .reasoning_length = output.reasoning.size(),
          .tool_calls = describe(output.tool_calls, store),
          .logprobs = c::describe(output.logprobs, store),
          .prompt_logprobs = c::describe(output.prompt_logprobs, store),
          .prompt_logprob_count = output.prompt_logprobs.size(),
          .finish_reason = called ? LOCKSTEP_FINISH_TOOL_CALLS
                                  : static_cast<lockstep_finish>(output.finish_reason),
          .last = output.last,
          .stop_token = output.stop_token.value_or(-1),
          .stop_string = output.stop_string ? output.stop_string->c_str() : nullptr,
          .error = output.error.empty() ? nullptr : output.error.c_str(),
          .routed_experts = output.routed_experts.empty() ? nullptr : output.routed_experts.data(),
          .routed_expert_count = output.routed_experts.size()};
}

}  // namespace

SamplingParams sampling_params(const lockstep_sampling* sampling) {
  const lockstep_sampling given = read(sampling, "sampling");
  if (given.score_only && given.max_tokens != 0) {
    reject_field("max_tokens", "max_tokens is {}, but score_only generates nothing; drop one",
                 given.max_tokens);
  }
  SamplingParams params;
  if (given.n != 0) params.n = given.n;
  if (given.max_tokens != 0 || given.score_only) params.max_tokens = given.max_tokens;
  params.min_tokens = given.min_tokens;
  params.temperature = given.temperature;
  params.top_k = given.top_k;
  if (given.top_p != 0) params.top_p = given.top_p;
  params.min_p = given.min_p;
  params.presence_penalty = given.presence_penalty;
  params.frequency_penalty = given.frequency_penalty;
  if (given.repetition_penalty != 0) params.repetition_penalty = given.repetition_penalty;
  if (given.seed != 0 || given.has_seed) params.seed = given.seed;
  for (const auto& [token, bias] : view(given.logit_bias, given.logit_bias_count, "logit_bias")) {
    params.logit_bias[token] = bias;
  }
  params.stop = texts(given.stop, given.stop_count, "stop");
  params.stop_token_ids = copy(given.stop_token_ids, given.stop_token_count, "stop_token_ids");
  params.shown_tokens = copy(given.shown_tokens, given.shown_token_count, "shown_tokens");
  if (given.logprobs || given.top_logprobs != 0) params.logprobs = given.top_logprobs;
  if (given.prompt_logprobs || given.top_prompt_logprobs != 0) {
    params.prompt_logprobs = given.top_prompt_logprobs;
  }
  params.allowed_token_ids =
      copy(given.allowed_token_ids, given.allowed_token_count, "allowed_token_ids");
  params.bad_words = texts(given.bad_words, given.bad_word_count, "bad_words");
  params.include_stop_str_in_output = given.include_stop_str_in_output;
  if (given.thinking_token_budget != 0 || given.has_thinking_token_budget) {
    params.thinking_token_budget = given.thinking_token_budget;
  }
  params.routed_experts_prompt_start = static_cast<int>(
      std::clamp<int64_t>(given.routed_experts_prompt_start, INT32_MIN, INT32_MAX));
  params.ignore_eos = given.ignore_eos;
  params.skip_special_tokens = !given.keep_special_tokens;
  StructuredOutputs& form = params.structured_outputs;
  form.json_object = given.json_object;
  form.json = text_or(given.json_schema);
  form.regex = text_or(given.regex);
  form.choice = texts(given.choices, given.choice_count, "choices");
  form.after = text_or(given.constrain_after);
  form.grammar = text_or(given.grammar);
  return params;
}

const lockstep_sampling* describe(const SamplingParams& sampling, Store& store) {
  std::vector<lockstep_bias> biases;
  biases.reserve(sampling.logit_bias.size());
  for (const auto& [token, bias] : sampling.logit_bias) biases.push_back({token, bias});
  const StructuredOutputs& form = sampling.structured_outputs;
  return store.keep(
      lockstep_sampling{.size = sizeof(lockstep_sampling),
                        .n = sampling.n,
                        .max_tokens = sampling.max_tokens.value_or(0),
                        .min_tokens = sampling.min_tokens,
                        .temperature = sampling.temperature,
                        .top_k = sampling.top_k,
                        .top_p = sampling.top_p,
                        .min_p = sampling.min_p,
                        .presence_penalty = sampling.presence_penalty,
                        .frequency_penalty = sampling.frequency_penalty,
                        .repetition_penalty = sampling.repetition_penalty,
                        .seed = sampling.seed.value_or(0),
                        .logit_bias = store.array(std::move(biases)),
                        .logit_bias_count = sampling.logit_bias.size(),
                        .stop = describe(sampling.stop, store),
                        .stop_count = sampling.stop.size(),
                        .stop_token_ids = store.array(sampling.stop_token_ids),
                        .stop_token_count = sampling.stop_token_ids.size(),
                        .shown_tokens = store.array(sampling.shown_tokens),
                        .shown_token_count = sampling.shown_tokens.size(),
                        .top_logprobs = sampling.logprobs.value_or(0),
                        .top_prompt_logprobs = sampling.prompt_logprobs.value_or(0),
                        .logprobs = sampling.logprobs.has_value(),
                        .prompt_logprobs = sampling.prompt_logprobs.has_value(),
                        .score_only = sampling.max_tokens == 0,
                        .has_seed = sampling.seed.has_value(),
                        .ignore_eos = sampling.ignore_eos,
                        .keep_special_tokens = !sampling.skip_special_tokens,
                        .json_object = form.json_object,
                        .json_schema = store.text_or_null(form.json),
                        .regex = store.text_or_null(form.regex),
                        .choices = describe(form.choice, store),
                        .choice_count = form.choice.size(),
                        .constrain_after = store.text_or_null(form.after),
                        .allowed_token_ids = store.array(sampling.allowed_token_ids),
                        .allowed_token_count = sampling.allowed_token_ids.size(),
                        .bad_words = describe(sampling.bad_words, store),
                        .bad_word_count = sampling.bad_words.size(),
                        .include_stop_str_in_output = sampling.include_stop_str_in_output,
                        .has_thinking_token_budget = sampling.thinking_token_budget.has_value(),
                        .thinking_token_budget = sampling.thinking_token_budget.value_or(0),
                        .grammar = store.text_or_null(form.grammar),
                        .routed_experts_prompt_start = sampling.routed_experts_prompt_start});
}

ChatRequest chat_request(const lockstep_chat* chat) {
  const lockstep_chat given = read(chat, "chat");
  ChatRequest request;
  request.chat.messages_json = &need(given.messages_json, "messages_json");
  request.chat.variables_json = text_or(given.variables_json);
  request.chat.add_generation_prompt = !given.no_generation_prompt && !given.continue_final_message;
  request.chat.continue_final_message = given.continue_final_message;
  request.tools_json = text_or(given.tools_json);
  request.tool_choice = text_or(given.tool_choice);
  request.tool_name = text_or(given.tool_name);
  request.parallel_tool_calls = !given.single_tool_call;
  request.add_special_tokens = given.add_special_tokens;
  return request;
}

const lockstep_chat* describe(const ChatRequest& chat, Store& store) {
  return store.keep(lockstep_chat{.size = sizeof(lockstep_chat),
                                  .messages_json = store.text(chat.chat.messages_json),
                                  .tools_json = store.text_or_null(chat.tools_json),
                                  .tool_choice = store.text_or_null(chat.tool_choice),
                                  .tool_name = store.text_or_null(chat.tool_name),
                                  .single_tool_call = !chat.parallel_tool_calls,
                                  .no_generation_prompt = !chat.chat.add_generation_prompt,
                                  .continue_final_message = chat.chat.continue_final_message,
                                  .add_special_tokens = chat.add_special_tokens,
                                  .variables_json = store.text_or_null(chat.chat.variables_json)});
}

const lockstep_logprobs* describe(std::span<const PositionLogprobs> positions, Store& store) {
  std::vector<lockstep_logprobs> all;
  for (const PositionLogprobs& position : positions) {
    std::vector<lockstep_logprob> top;
    top.reserve(position.top.size());
    for (const TokenLogprob& entry : position.top) top.push_back(describe(entry));
    all.push_back({describe(position.chosen), store.array(std::move(top)), position.top.size()});
  }
  return store.array(std::move(all));
}

lockstep_request describe(Request request, Store& store) {
  request.on_output = nullptr;
  const Request& kept = *store.keep(std::move(request));
  std::vector<lockstep_resumed> resume;
  resume.reserve(kept.resume.size());
  for (const auto& [choice, tokens] : kept.resume) {
    resume.push_back({choice, tokens.data(), tokens.size()});
  }
  return {.size = sizeof(lockstep_request),
          .tokens = kept.prompt.empty() ? nullptr : kept.prompt.data(),
          .token_count = kept.prompt.size(),
          .embeddings = kept.prompt_embeds.empty() ? nullptr : kept.prompt_embeds.data(),
          .float_count = kept.prompt_embeds.size(),
          .sampling = describe(kept.sampling, store),
          .priority = kept.priority,
          .cache_salt = store.text_or_null(kept.cache_salt),
          .resume = store.array(std::move(resume)),
          .resume_count = kept.resume.size(),
          .lora = describe(kept.lora, store)};
}

ParsedOutput parse(Output output, ChatParser& parser) {
  // Another engine has delivered what this text gives.
  if (!output.resumed_text.empty()) parser.push(output.resumed_text);
  ChatDelta delta = parser.push(output.text, output.finish_reason);
  output.text = std::move(delta.content);
  return {std::move(output), std::move(delta.reasoning), std::move(delta.tool_calls),
          parser.called()};
}

const lockstep_output* describe(std::vector<ParsedOutput> outputs, Store& store) {
  std::vector<lockstep_output> list;
  for (const ParsedOutput& each : *store.keep(std::move(outputs))) {
    list.push_back(describe(each, store));
  }
  return store.list(std::move(list));
}

}  // namespace lockstep::c
