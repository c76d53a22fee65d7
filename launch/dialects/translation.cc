#include "launch/dialects/translation.h"

#include <lockstep/engine.h>

#include <algorithm>

#include "core/fail.h"
#include "launch/openai/thinking.h"

namespace lockstep::dialects {
namespace {

/// What a chat can ask for, and these replies have no place for.
constexpr std::string_view kChatOnlyFields = R"({
  "n": [1], "echo": [false], "logprobs": [false], "top_logprobs": [0], "prompt_logprobs": [],
  "return_token_ids": [false], "resume_token_ids": [[]]
})";

bool lies_under(std::string_view field, std::string_view parent) {
  return field.starts_with(parent) && (field.size() == parent.size() ||
                                       field[parent.size()] == '.' || field[parent.size()] == '[');
}

}  // namespace

Json function_of(const Fields& tool, std::string_view schema_key) {
  Json function = {{"name", tool["name"].as_text()}};
  if (const Fields text = tool["description"]) function["description"] = text.as_text();
  if (const Fields schema = tool[schema_key]) function["parameters"] = schema.as_object().json();
  if (tool.flag("strict", false)) function["strict"] = true;
  return function;
}

Json choice_of(const std::string& name) {
  return {{"type", "function"}, {"function", {{"name", name}}}};
}

// A null hides the body's field of that name.
Translation::Translation(const Fields& body, const Json& unsupported, std::string conversation)
    : body_(body),
      conversation_(std::move(conversation)),
      chat_{{"tools", nullptr}, {"tool_choice", nullptr}} {
  chat_.get_ref<Json::object_t&>().reserve(16);  // An object copies its values when it grows.
  static const Json chat_only = parse_json(kChatOnlyFields, "a table of fields");
  openai::refuse_fields(body, unsupported, "");
  openai::refuse_fields(body, chat_only, " on this route");
}

void Translation::restate(const std::string& field, Json value, const std::string& sent_as) {
  chat_[field] = std::move(value);
  names_.emplace_back(field, sent_as);
}

void Translation::add_tool(Json function, const Fields& tool, std::string_view schema_key) {
  Json& tools = chat_["tools"];
  const std::string place = fmt::format("tools[{}].function", tools.size());
  names_.emplace_back(place + ".parameters", tool[schema_key].name());
  names_.emplace_back(place, tool.name());
  tools.push_back({{"type", "function"}, {"function", std::move(function)}});
}

void Translation::set_schema(const Fields& format) {
  Json response_format = {{"type", "json_schema"}};
  response_format["json_schema"]["schema"] = format["schema"].as_object().json();
  restate("response_format", std::move(response_format), format.name());
}

void Translation::set_thinking(bool on) {
  Json& variables = chat_["chat_template_kwargs"] = body_.section("chat_template_kwargs").json();
  openai::switch_thinking(variables, on);
}

openai::ParsedRequest Translation::parse_chat(const openai::Model& model,
                                              std::optional<int> max_tokens) const {
  try {
    openai::ParsedRequest request = parse_request(model, openai::Route::chat, fields());
    const int room = model.room_to_answer(request.prompts.front().tokens.size());
    if (max_tokens) {
      request.sampling.max_tokens = room > 0 ? std::min(*max_tokens, room) : max_tokens;
    }
    return request;
  } catch (const openai::Refusal&) {
    throw;
  } catch (const Error& error) {
    throw_renamed(error);
  }
}

void Translation::blame(const Error& error) const {
  try {
    openai::throw_as_sent(error, openai::Route::chat, fields());
  } catch (const Error& as_a_chats) {
    throw_renamed(as_a_chats);
  }
}

void Translation::throw_renamed(const Error& error) const {
  const std::string& param = error.param();
  const auto name =
      std::ranges::find_if(names_, [&](const auto& each) { return lies_under(param, each.first); });
  std::string field =
      name == names_.end() ? param : name->second + param.substr(name->first.size());
  // The chat's messages are not numbered as the client's are.
  if (lies_under(param, "messages")) field = conversation_;
  std::string message = error.what();
  if (message.starts_with(param)) message.replace(0, param.size(), field);
  if (dynamic_cast<const ContextLengthError*>(&error)) throw ContextLengthError(message, field);
  throw Error(error.code(), message, field);
}

}  // namespace lockstep::dialects
