#include "runtime/chat/fitting.h"

#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/fail.h"
#include "runtime/chat/call_ids.h"
#include "runtime/chat/call_writer.h"
#include "runtime/chat/messages.h"

namespace lockstep::chat {
namespace {

/// Joins the message's parts, so that its text can be changed.
std::string& text_in(Json& message) {
  if (!message["content"].is_string()) message["content"] = text_of(message);
  return message["content"].get_ref<std::string&>();
}

void write_calls_as_text(Json& message, const CallFormat& format) {
  if (!message.contains("tool_calls")) return;
  std::string& content = text_in(message);
  if (!content.empty()) content += '\n';
  content += write_calls(format, message["tool_calls"]);
  message.erase("tool_calls");
}

Json repaired(Json messages, const TemplateTraits& traits, const Repairs& repairs) {
  Json result = Json::array();
  bool joins_next_user = false;
  for (size_t i = 0; i < messages.size(); ++i) {
    Json& message = messages[i];
    if (repairs.join_parts) text_in(message);
    const bool is_moved = repairs.to_user.contains(i);
    if (is_moved) message["role"] = "user";
    const bool joins_user = (is_moved || joins_next_user) && message["role"] == "user" &&
                            !result.empty() && result.back()["role"] == "user";
    const bool joins_system = repairs.merge_systems && result.size() == 1 &&
                              is_system(result.back()) && is_system(message);
    const bool joins_result = repairs.users_to_results && message["role"] == "user" &&
                              !result.empty() && result.back()["role"] == "tool";
    joins_next_user = is_moved;
    if (joins_user || joins_system || joins_result) {
      text_in(result.back()) += "\n\n" + text_of(message);
      continue;
    }
    const bool loses_text = repairs.before_calls.contains(i) && !repairs.calls_as_text;
    if (loses_text && traits.calls == &hermes_format()) {
      // As the model wrote it. Two turns would teach it to stop before a call.
      write_calls_as_text(message, hermes_format());
    } else if (loses_text) {
      Json text = std::exchange(message["content"], "");
      result.push_back({{"role", message["role"]}, {"content", std::move(text)}});
    }
    result.push_back(std::move(message));
  }
  return result;
}

void write_arguments_as_text(Json& message) {
  if (!message.contains("tool_calls")) return;
  for (Json& call : message["tool_calls"]) {
    Json& arguments = call["function"]["arguments"];
    arguments = to_text(arguments);
  }
}

/// Gives the content its last form, and puts the reasoning where the template looks for it.
void fit_content(Json& message, const TemplateTraits& traits) {
  const Json reasoning = message.value("reasoning_content", Json());
  const bool has_reasoning =
      reasoning.is_string() && !reasoning.get_ref<const std::string&>().empty();
  // Harmony takes the text beside a call for reasoning, and refuses to have both.
  if (has_reasoning && traits.thinking_or_text && message.contains("tool_calls") &&
      !text_of(message).empty()) {
    text_in(message).insert(0, reasoning.get<std::string>() + "\n\n");
    for (const char* key : {"reasoning", "reasoning_content", "thinking"}) message.erase(key);
  }
  Json parts = Json::array();
  if (has_reasoning && traits.thinking_parts) {
    parts.push_back({{"type", "thinking"}, {"thinking", reasoning}});
  } else if (!traits.reads_parts(message["role"].get_ref<const std::string&>())) {
    return;
  }
  for (Json& text : message["content"]) parts.push_back({{"type", "text"}, {"text", text}});
  message["content"] = std::move(parts);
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
      plain.back()["content"].get_ref<std::string&>() += fmt::format(
          "{}<tool_response>\n{}\n</tool_response>", after_result ? "\n" : "", text_of(message));
    }
    after_result = is_result;
  }
  return plain;
}

void add_instructions(Json& messages, const std::string& text, const TemplateTraits& traits) {
  if (is_system(messages.front())) {
    text_in(messages.front()) += "\n\n" + text;
  } else if (traits.shows_system) {
    messages.insert(messages.begin(), Json{{"role", "system"}, {"content", text}});
  } else {
    text_in(messages.front()).insert(0, text + "\n\n");
  }
}

Json& with_default(Json& object, const char* key, Json value) {
  Json& member = object[key];
  if (member.is_null()) member = std::move(value);
  return member;
}

}  // namespace

bool is_system(const Json& message) {
  return message["role"] == "system" || message["role"] == "developer";
}

Json fit_messages(Json messages, const TemplateTraits& traits, const Repairs& repairs,
                  const std::string& instructions) {
  messages = repaired(std::move(messages), traits, repairs);
  fit_ids(messages, traits.short_ids ? CallFormat::Ids::nine : traits.written_calls().ids);
  for (Json& message : messages) {
    if (!traits.shows_calls || repairs.calls_as_text) {
      write_calls_as_text(message, traits.written_calls());
    } else if (traits.text_arguments) {
      write_arguments_as_text(message);
    }
  }
  if (traits.single_calls) messages = split_calls(std::move(messages));
  if (!traits.shows_results || repairs.calls_as_text) {
    messages = results_as_text(std::move(messages));
  }
  if (!instructions.empty()) add_instructions(messages, instructions, traits);
  for (Json& message : messages) fit_content(message, traits);
  return messages;
}

Json fit_tools(Json tools, const Repairs& repairs) {
  if (!repairs.complete_tools) return tools;
  for (Json& tool : tools) {
    with_default(tool, "type", "function");
    with_default(tool["function"], "description", "");
    Json& parameters = with_default(tool["function"], "parameters", Json::object());
    with_default(parameters, "type", "object");
    with_default(parameters, "required", Json::array());
    for (Json& property : with_default(parameters, "properties", Json::object())) {
      if (property.is_object()) with_default(property, "description", "");
    }
  }
  return tools;
}

}  // namespace lockstep::chat
