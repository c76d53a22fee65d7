#include "runtime/chat/messages.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "core/fail.h"
#include "core/fields.h"

namespace lockstep::chat {
namespace {

constexpr size_t kMaxRoleBytes = 256;

/// OpenAI sends arguments as JSON in a string, and templates expect the object. What a model wrote
/// need not be one, as when `max_tokens` cut it, and the conversation must go on all the same.
Json read_arguments(const Fields& function) {
  const Json* given = function.find("arguments");
  if (!given) return Json::object();
  Json arguments = *given;
  if (given->is_string()) {
    const auto& text = given->get_ref<const std::string&>();
    if (text.find_first_not_of(" \t\r\n") == std::string::npos) return Json::object();
    check_value_count(text, "messages");
    try {
      arguments = parse_json(text, "the arguments");
    } catch (const Error&) {
      arguments = text;
    }
  }
  if (arguments.is_object()) return arguments;
  if (arguments.empty()) return Json::object();  // Null, or an empty list.
  return {{"raw_arguments", given->is_string() ? given->get<std::string>() : to_text(*given)}};
}

Json read_call(const Fields& call) {
  const Fields function = call.required("function");
  const std::string name = function["name"].as_text();
  Json plain;
  if (call.has("id")) plain["id"] = call.text("id");
  plain["type"] = "function";
  plain["function"]["name"] = name;
  plain["function"]["arguments"] = read_arguments(function);
  return plain;
}

Json read_calls(const Fields& message) {
  if (const Fields old = message["function_call"]; !old.json().empty()) {
    old.complain("is not supported; send tool_calls");
  }
  Json calls = Json::array();
  for (const Fields& call : message["tool_calls"].items("a list of calls")) {
    calls.push_back(read_call(call));
  }
  return calls;
}

std::string read_part(const Fields& part) {
  if (part.is_text()) return part.as_text();
  const Fields type = part["type"];
  if (type.json() != "text" && type.json() != "refusal") type.must_be("\"text\"");
  return part[type.as_text()].as_text();
}

/// The text of each part.
Json read_content(const Fields& message, bool is_assistants) {
  const Fields given = is_assistants ? message["content"] : message.required("content");
  Json texts = Json::array();
  if (!given.is_text()) {
    for (const Fields& part : given.items("a string or a list of text parts")) {
      texts.push_back(read_part(part));
    }
  } else if (!given.as_text().empty()) {
    texts.push_back(given.json());
  }
  std::string refusal = is_assistants ? message.text("refusal") : "";
  if (!refusal.empty()) texts.push_back(std::move(refusal));
  return texts;
}

/// Clients and templates each know the reasoning by one of its two names.
void name_reasoning_twice(Json& message) {
  for (const auto& [from, to] :
       {std::pair("reasoning", "reasoning_content"), std::pair("reasoning_content", "reasoning")}) {
    if (!message.contains(from) || !message[from].is_string() || message.contains(to)) continue;
    Json text = message[from];
    message[to] = std::move(text);
  }
}

Json read_message(const Fields& message, const TemplateTraits& traits) {
  std::string role = message.text("role");
  if (role.empty()) message["role"].complain("is required");
  if (role.size() > kMaxRoleBytes) {
    message["role"].must_be(fmt::format("at most {} bytes", kMaxRoleBytes));
  }
  if (role == "developer" && !traits.knows_developer) role = "system";
  Json plain = Json::object();
  auto& entries = plain.get_ref<Json::object_t&>();
  for (const auto& [key, value] : message.json().get_ref<const Json::object_t&>()) {
    if (!value.is_null() && key != "tool_calls" && key != "refusal") {
      entries.emplace_back(key, value);
    }
  }
  plain["role"] = role;
  if (const Fields id = message["tool_call_id"]) plain["tool_call_id"] = id.as_text();
  plain["content"] = read_content(message, role == "assistant");
  if (plain["content"].size() < 2 || !traits.reads_parts(role)) plain["content"] = text_of(plain);
  if (Json calls = read_calls(message); !calls.empty()) plain["tool_calls"] = std::move(calls);
  if (role == "assistant") name_reasoning_twice(plain);
  return plain;
}

}  // namespace

Json read_messages(std::string_view json, const TemplateTraits& traits) {
  const Json given = parse_json_field(json, "messages");
  if (!given.is_array() || given.empty()) {
    reject_type("messages", given, "a list of at least one message");
  }
  Json messages = Json::array();
  for (size_t i = 0; i < given.size(); ++i) {
    messages.push_back(read_message(Fields(given[i], fmt::format("messages[{}]", i)), traits));
  }
  return messages;
}

std::string text_of(const Json& message) {
  std::string text;
  std::string_view separator;
  for (const Json& part : message["content"]) {  // A string is its own only part.
    text.append(std::exchange(separator, "\n")).append(part.get_ref<const std::string&>());
  }
  return text;
}

// A value takes hundreds of bytes on its way through a template, and as few as two of the text, so
// they are counted before any is made. Each but the first follows a comma or an opening bracket.
void check_value_count(std::string_view json, const std::string& field) {
  size_t values = 0;
  bool in_string = false;
  for (size_t i = 0; i < json.size(); ++i) {
    const char c = json[i];
    if (c == '\\') ++i;
    if (c == '"') in_string = !in_string;
    if (!in_string && (c == ',' || c == '[' || c == '{') && ++values > kMaxRequestValues) {
      reject_field(field, "{} has more than {} JSON values, which is the limit; shorten it", field,
                   kMaxRequestValues);
    }
  }
}

}  // namespace lockstep::chat
