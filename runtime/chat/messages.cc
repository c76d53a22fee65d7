#include "runtime/chat/messages.h"

#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/fail.h"
#include "core/fields.h"
#include "runtime/chat/tools.h"

namespace lockstep::chat {
namespace {

constexpr size_t kMaxRoleBytes = 256;

/// OpenAI sends arguments as JSON in a string, and templates expect the object.
Json read_arguments(const Fields& function) {
  const std::string name = function.name_of("arguments");
  const Json* given = function.find("arguments");
  if (!given) return Json::object();
  if (given->is_string() && given->get_ref<const std::string&>().empty()) return Json::object();
  Json arguments = given->is_string() ? parse_json_field(given->get<std::string>(), name) : *given;
  if (!arguments.is_object()) reject_type(name, arguments, "a JSON object");
  return arguments;
}

std::string fit_id(const std::string& id, const TemplateTraits& traits) {
  if (!traits.short_ids) return id;
  return (std::string(kShortId, '0') + id).substr(id.size());
}

Json read_call(const Fields& call, const TemplateTraits& traits) {
  const std::optional<Fields> function = call.object("function");
  if (!function) reject_missing(call.name_of("function"));
  const std::optional<std::string> name = function->text("name");
  if (!name) reject_missing(function->name_of("name"));
  Json arguments = read_arguments(*function);
  Json plain;
  if (const auto id = call.text("id")) plain["id"] = fit_id(*id, traits);
  plain["type"] = "function";
  plain["function"]["name"] = *name;
  if (traits.text_arguments) arguments = to_text(arguments);
  plain["function"]["arguments"] = std::move(arguments);
  return plain;
}

Json read_calls(const Fields& message, const TemplateTraits& traits) {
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
    calls.push_back(read_call(Fields(call, fmt::format("{}[{}]", name, calls.size())), traits));
  }
  return calls;
}

Json read_message(const Fields& message, const TemplateTraits& traits, const CallSyntax& syntax) {
  const std::optional<std::string> role = message.text("role");
  if (!role || role->empty()) reject_missing(message.name_of("role"));
  if (role->size() > kMaxRoleBytes) {
    reject_type(message.name_of("role"), *role, fmt::format("at most {} bytes", kMaxRoleBytes));
  }
  Json plain = Json::object();
  auto& entries = plain.get_ref<Json::object_t&>();
  for (const auto& [key, value] : message.json().get_ref<const Json::object_t&>()) {
    if (!value.is_null() && key != "tool_calls") entries.emplace_back(key, value);
  }
  if (const auto id = message.text("tool_call_id")) plain["tool_call_id"] = fit_id(*id, traits);

  if (*role != "assistant" && !message.find("content")) reject_missing(message.name_of("content"));
  std::string content = message.content("content").value_or("");
  Json calls = read_calls(message, traits);
  if (!traits.shows_calls) {
    for (const Json& call : calls) {
      if (!content.empty()) content += '\n';
      const Json& function = call["function"];
      content += write_call(syntax, to_text(function["name"]), to_text(function["arguments"]));
    }
  }
  plain["content"] = std::move(content);
  if (traits.shows_calls && !calls.empty()) plain["tool_calls"] = std::move(calls);
  return plain;
}

std::string id_in(const Json& object, const char* key) { return object.value(key, ""); }

/// Gives each call a message of its own, with its result right after it.
Json split_calls(Json messages) {
  Json split = Json::array();
  for (auto next = messages.begin(); next != messages.end();) {
    Json& message = *next++;
    if (!message.contains("tool_calls") || message["tool_calls"].size() == 1) {
      split.push_back(std::move(message));
      continue;
    }
    std::multimap<std::string, Json*> results;
    const auto first_result = next;
    for (; next != messages.end() && (*next)["role"] == "tool"; ++next) {
      results.emplace(id_in(*next, "tool_call_id"), &*next);
    }
    for (Json& call : std::exchange(message["tool_calls"], nullptr)) {
      const std::string id = id_in(call, "id");
      message["tool_calls"] = Json::array({std::move(call)});
      Json bare = {{"role", message["role"]}, {"content", ""}};
      split.push_back(std::exchange(message, std::move(bare)));
      if (const auto found = results.lower_bound(id);
          found != results.end() && found->first == id) {
        split.push_back(std::exchange(*found->second, nullptr));
        results.erase(found);
      }
    }
    for (auto result = first_result; result != next; ++result) {
      if (!result->is_null()) split.push_back(std::move(*result));
    }
  }
  return split;
}

/// Turns results into the user's messages. Those in a row make one, since some templates insist
/// that the roles alternate.
Json results_as_text(Json messages) {
  Json plain = Json::array();
  bool after_result = false;
  for (Json& message : messages) {
    const bool is_result = message["role"] == "tool";
    if (!is_result) {
      plain.push_back(std::move(message));
    } else {
      if (!after_result) plain.push_back({{"role", "user"}, {"content", ""}});
      plain.back()["content"].get_ref<std::string&>() +=
          fmt::format("{}<tool_response>\n{}\n</tool_response>", after_result ? "\n" : "",
                      message["content"].get_ref<const std::string&>());
    }
    after_result = is_result;
  }
  return plain;
}

}  // namespace

Json read_messages(std::string_view json, const TemplateTraits& traits, const CallSyntax& syntax) {
  const Json given = parse_json_field(json, "messages");
  if (!given.is_array() || given.empty()) {
    reject_type("messages", given, "a list of at least one message");
  }
  Json messages = Json::array();
  for (size_t i = 0; i < given.size(); ++i) {
    messages.push_back(
        read_message(Fields(given[i], fmt::format("messages[{}]", i)), traits, syntax));
  }
  if (traits.single_calls) messages = split_calls(std::move(messages));
  if (!traits.shows_results) messages = results_as_text(std::move(messages));
  return messages;
}

void add_instructions(Json& messages, const std::string& text, const TemplateTraits& traits) {
  auto& first = messages.front()["content"].get_ref<std::string&>();
  if (messages.front()["role"] == "system") {
    first += "\n\n" + text;
  } else if (traits.shows_system) {
    messages.insert(messages.begin(), Json{{"role", "system"}, {"content", text}});
  } else {
    first.insert(0, text + "\n\n");
  }
}

}  // namespace lockstep::chat
