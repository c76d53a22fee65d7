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
  const std::optional<Fields> function = call.object("function");
  if (!function) reject_missing(call.name_of("function"));
  const std::optional<std::string> name = function->text("name");
  if (!name) reject_missing(function->name_of("name"));
  Json plain;
  if (const auto id = call.text("id")) plain["id"] = *id;
  plain["type"] = "function";
  plain["function"]["name"] = *name;
  plain["function"]["arguments"] = read_arguments(*function);
  return plain;
}

Json read_calls(const Fields& message) {
  if (const Json* old = message.find("function_call"); old && !old->empty()) {
    const std::string name = message.name_of("function_call");
    reject_field(name, "{} is not supported; send tool_calls", name);
  }
  Json calls = Json::array();
  const Json* given = message.find("tool_calls");
  if (!given) return calls;
  const std::string name = message.name_of("tool_calls");
  if (!given->is_array()) reject_type(name, *given, "a list of calls");
  for (const Json& call : *given) {
    calls.push_back(read_call(Fields(call, fmt::format("{}[{}]", name, calls.size()))));
  }
  return calls;
}

std::string read_part(const Json& given, const std::string& name) {
  if (given.is_string()) return given.get<std::string>();
  const Fields part(given, name);
  const Json* type = part.find("type");
  if (!type) reject_missing(part.name_of("type"));
  if (*type != "text" && *type != "refusal") reject_type(part.name_of("type"), *type, "\"text\"");
  const auto& key = type->get_ref<const std::string&>();
  std::optional<std::string> text = part.text(key);
  if (!text) reject_missing(part.name_of(key));
  return std::move(*text);
}

/// The text of each part.
Json read_content(const Fields& message, bool is_assistants) {
  const std::string name = message.name_of("content");
  const Json* given = message.find("content");
  if (!given && !is_assistants) reject_missing(name);
  Json texts = Json::array();
  if (given && given->is_array()) {
    for (const Json& part : *given) {
      texts.push_back(read_part(part, fmt::format("{}[{}]", name, texts.size())));
    }
  } else if (given) {
    if (!given->is_string()) reject_type(name, *given, "a string or a list of text parts");
    if (!given->get_ref<const std::string&>().empty()) texts.push_back(*given);
  }
  std::string refusal = is_assistants ? message.text("refusal").value_or("") : "";
  if (!refusal.empty()) texts.push_back(std::move(refusal));
  return texts;
}

Json read_message(const Fields& message, const TemplateTraits& traits) {
  std::string role = message.text("role").value_or("");
  if (role.empty()) reject_missing(message.name_of("role"));
  if (role.size() > kMaxRoleBytes) {
    reject_type(message.name_of("role"), role, fmt::format("at most {} bytes", kMaxRoleBytes));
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
  if (const auto id = message.text("tool_call_id")) plain["tool_call_id"] = *id;
  plain["content"] = read_content(message, role == "assistant");
  if (plain["content"].size() < 2 || !traits.reads_parts(role)) plain["content"] = text_of(plain);
  if (Json calls = read_calls(message); !calls.empty()) plain["tool_calls"] = std::move(calls);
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
  constexpr size_t kMaxValues = 500'000;
  size_t values = 0;
  bool in_string = false;
  for (size_t i = 0; i < json.size(); ++i) {
    const char c = json[i];
    if (c == '\\') ++i;
    if (c == '"') in_string = !in_string;
    if (!in_string && (c == ',' || c == '[' || c == '{') && ++values > kMaxValues) {
      reject_field(field, "{} has more than {} JSON values, which is the limit; shorten it", field,
                   kMaxValues);
    }
  }
}

}  // namespace lockstep::chat
