#include "launch/openai/prompt.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/fail.h"
#include "launch/openai/thinking.h"

namespace lockstep::openai {
namespace {

constexpr size_t kMaxPrompts = 2048;
constexpr std::string_view kPromptForms = "a string, a list of token ids, or a list of either";

Prompt read_prompt(const Model& model, const Json& value, bool add_special_tokens) {
  if (value.is_array()) return {.tokens = Fields::of(value, "prompt").as_token_ids()};
  if (!value.is_string()) reject_type("prompt", value, kPromptForms);
  const auto& text = value.get_ref<const std::string&>();
  return {.tokens = model.tokenizer_for("prompt").encode(text, add_special_tokens),
          .echo_text = text,
          .has_special_tokens = add_special_tokens};
}

Chat read_chat(const Fields& body) {
  Chat chat{.messages_json = to_text(body.required("messages").json())};
  const Fields given = body.section("chat_template_kwargs");
  Json variables = given ? given.json() : Json::object();
  if (const Fields effort = body["reasoning_effort"]) {
    variables["reasoning_effort"] = effort.as_text();
    switch_thinking(variables, effort.json() != "none");
  }
  if (!variables.empty()) chat.variables_json = to_text(variables);
  chat.continue_final_message = body.flag("continue_final_message", false);
  chat.add_generation_prompt = body.flag("add_generation_prompt", !chat.continue_final_message);
  if (chat.continue_final_message && chat.add_generation_prompt) {
    reject_field("continue_final_message",
                 "continue_final_message and add_generation_prompt are both true; choose one");
  }
  return chat;
}

std::string read_tool_choice(const Fields& body) {
  const Fields given = body["tool_choice"];
  if (!given) return {};
  if (given.is_text()) return given.as_text();
  if (!given.is_object()) given.must_be("a string or an object");
  return to_text(given.json());
}

/// The most tokens that a prompt may keep.
std::optional<size_t> read_truncation(const Model& model, const Fields& body, int max_tokens) {
  const Fields given = body["truncate_prompt_tokens"];
  if (!given) return std::nullopt;
  const int context = model.info.max_model_len;
  const int limit = given.as<int>();
  if (limit != -1 && (limit < 1 || limit > context)) {
    given.must_be(fmt::format("from 1 to {}, or -1 for all that leave room to answer", context));
  }
  if (limit != -1) return limit;
  if (model.info.encoder_decoder) return context;
  return context - (max_tokens >= 0 && max_tokens < context ? max_tokens : 1);
}

}  // namespace

std::vector<Prompt> read_prompts(const Model& model, const Fields& body) {
  const Json* given = &body.required("prompt").json();
  const bool add_special_tokens = body.flag("add_special_tokens", true);
  const bool several = given->is_array() && !given->empty() && !given->front().is_number();
  if (!several) return {read_prompt(model, *given, add_special_tokens)};

  if (given->size() > kMaxPrompts) {
    reject_field("prompt", "prompt lists {} prompts, but the limit is {}; split the request",
                 given->size(), kMaxPrompts);
  }
  std::vector<Prompt> prompts;
  for (const Json& item : *given) prompts.push_back(read_prompt(model, item, add_special_tokens));
  return prompts;
}

PreparedChat read_conversation(const Model& model, const Fields& body, SamplingParams sampling) {
  ChatRequest request;
  request.chat = read_chat(body);
  if (const Json* tools = body.find("tools")) request.tools_json = to_text(*tools);
  request.tool_choice = read_tool_choice(body);
  request.parallel_tool_calls = body.flag("parallel_tool_calls", true);
  request.add_special_tokens = body.flag("add_special_tokens", false);
  model.tokenizer_for("messages");
  return model.chat->prepare(request, std::move(sampling));
}

std::string read_chat_echo(const Fields& body) {
  const Fields last(body["messages"].json().back());
  if (last.text("role") != "assistant") return {};
  if (!last["content"].is_list()) return last.text("content");
  std::vector<std::string> texts;
  for (const Fields& part : last["content"].items()) {
    texts.push_back(part.is_text() ? part.as_text() : part.text(part.text("type")));
  }
  return fmt::format("{}", fmt::join(texts, "\n"));
}

void truncate_prompts(const Model& model, const Fields& body, int max_tokens,
                      std::vector<Prompt>& prompts) {
  const std::string side = body.text("truncation_side", "left");
  if (side != "left" && side != "right") body["truncation_side"].must_be(R"("left" or "right")");
  const std::optional<size_t> limit = read_truncation(model, body, max_tokens);
  for (Prompt& prompt : prompts) {
    std::vector<TokenId>& tokens = prompt.tokens;
    if (!limit || tokens.size() <= *limit) continue;
    // As in `transformers`, the tokens around a text stay.
    std::vector<TokenId> around;
    if (prompt.has_special_tokens) around = model.tokenizer->encode("", true);
    if (around.size() >= *limit) around.clear();
    const ptrdiff_t before = std::ranges::mismatch(around, tokens).in1 - around.begin();
    const auto excess = static_cast<ptrdiff_t>(tokens.size() - *limit);
    const auto first = side == "left" ? tokens.begin() + before
                                      : tokens.end() - (std::ssize(around) - before) - excess;
    tokens.erase(first, first + excess);
    prompt.echo_text.reset();
  }
}

void read_resume(const Fields& body, int n, std::vector<Prompt>& prompts) {
  const std::string field = "resume_token_ids";
  const Json* given = body.find(field);
  if (!given || n < 1) return;
  if (!given->is_array()) reject_type(field, *given, "a list of token ids, or one for each choice");
  if (given->empty()) return;
  const bool flat = given->front().is_number();
  const size_t count = flat ? 1 : given->size();
  if (count != prompts.size() * n) {
    reject_field(field,
                 "{} has the tokens of {} choices, but the request has {}; give a list for each, "
                 "or null for one that has finished",
                 field, count, prompts.size() * n);
  }
  for (size_t i = 0; i < count; ++i) {
    const Json& tokens = flat ? *given : (*given)[i];
    if (tokens.is_null()) continue;
    prompts[i / n].resume.push_back(
        {static_cast<int>(i % n), Fields::of(tokens, field).as_token_ids()});
  }
  for (Prompt& prompt : prompts) prompt.finished = prompt.resume.empty();
  if (std::ranges::all_of(prompts, &Prompt::finished)) {
    reject_field(field, "{} is null for every choice, which leaves nothing to do", field);
  }
}

}  // namespace lockstep::openai
