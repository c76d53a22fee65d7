#include "core/text/chat_template.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "core/fail.h"
#include "core/json.h"
#include "core/text/jinja/string_ops.h"

namespace lockstep::text {
namespace {

using jinja::Dict;
using jinja::List;
using jinja::Value;

Value value_of(const Json& json) {
  if (json.is_string()) return json.get<std::string>();
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_null()) return nullptr;
  if (json.is_array()) {
    List items;
    for (const Json& item : json) items.push_back(value_of(item));
    return items;
  }
  if (json.is_object()) {
    Dict dict;
    for (const auto& [key, item] : json.get_ref<const Json::object_t&>()) {
      dict.set(key, value_of(item));
    }
    return dict;
  }
  const bool is_huge =
      json.is_number_unsigned() && json.get<uint64_t>() > std::numeric_limits<int64_t>::max();
  return json.is_number_float() || is_huge ? Value(json.get<double>()) : Value(json.get<int64_t>());
}

/// Leaves out what is null, and gives the model's reasoning both of the names that templates use.
Dict tidy_message(const Value& message) {
  if (!message.is(Value::Kind::dict)) {
    reject_field("messages", "each message must be an object, but one is {}", message.type_name());
  }
  const Value* reasoning = nullptr;
  for (const char* key : {"reasoning", "thinking", "reasoning_content"}) {  // The last one wins.
    const Value* found = message.dict().find_name(key);
    if (found && found->is_given()) reasoning = found;
  }
  Dict tidy;
  if (reasoning) tidy.set("thinking", *reasoning);
  for (const auto& [key, value] : message.dict().entries()) {
    if (value.is_given()) tidy.set(key, value);
  }
  if (reasoning) tidy.set("reasoning_content", *reasoning);
  return tidy;
}

List read_messages(std::string_view json) {
  const Value given = value_of(parse_json(json, "messages"));
  if (!given.is_list() || given.list().empty()) {
    reject_field("messages", "messages must be a list of at least one message");
  }
  List messages;
  for (const Value& message : given.list()) messages.emplace_back(tidy_message(message));
  return messages;
}

/// To leave the last message open, its text is rendered with this after it, and the prompt is cut
/// there. The space shows whether the template trims the text.
constexpr std::string_view open_end = "CONTINUE_FINAL_MESSAGE_TAG ";

[[noreturn]] void cannot_continue(std::string_view reason) {
  reject_field("continue_final_message", "continue_final_message is set, but {}", reason);
}

/// Marks the end of the text under `key`, and copies that text to `original`. In a list of parts,
/// it is the last one with text.
Value with_open_end(const Value& holder, const char* key, std::string& original) {
  Dict marked = holder.dict();
  const Value* content = marked.find_name(key);
  if (content && content->is_text()) {
    original = content->text();
    marked.set(key, original + std::string(open_end));
    return marked;
  }
  List parts = content && content->is_list() ? content->list() : List();
  const auto last = std::find_if(parts.rbegin(), parts.rend(), [](const Value& part) {
    return part.is(Value::Kind::dict) && part.dict().find_name("text");
  });
  if (last == parts.rend()) cannot_continue("the last message has no text to continue");
  *last = with_open_end(*last, "text", original);
  marked.set(key, std::move(parts));
  return marked;
}

std::string cut_at_open_end(std::string_view prompt, std::string_view last_text) {
  const size_t end = prompt.rfind(open_end.substr(0, open_end.size() - 1));
  if (end == std::string_view::npos ||
      jinja::find(prompt, jinja::strip(last_text, jinja::Side::both)) == std::string_view::npos) {
    cannot_continue("the chat template rewrites or drops the last message");
  }
  const std::string_view kept = prompt.substr(0, end);
  const bool trims = !prompt.substr(end).starts_with(open_end);
  return std::string(trims ? jinja::strip(kept, jinja::Side::right) : kept);
}

}  // namespace

ChatTemplates::ChatTemplates(const std::map<std::string, std::string>& sources,
                             const std::map<std::string, std::string>& special_tokens) {
  for (const auto& [name, source] : sources) {
    source_ += source;
    try {
      templates_[name].body.emplace(source);
    } catch (const Error& error) {
      templates_[name].error = error.what();
    }
  }
  for (const auto& [role, token] : special_tokens) defaults_.set(role, token);
  defaults_.set("tools", nullptr);
  defaults_.set("documents", nullptr);
}

const jinja::Template& ChatTemplates::choose(bool has_tools) const {
  auto found = has_tools ? templates_.find("tool_use") : templates_.end();
  if (found == templates_.end()) found = templates_.find("default");
  if (found == templates_.end()) {
    reject("the model has no {}chat template; give one with --chat-template",
           empty() ? "" : "default ");
  }
  if (!found->second.body) reject("{}", found->second.error);
  return *found->second.body;
}

std::string ChatTemplates::render(const Chat& chat, size_t steps) const {
  Dict variables = defaults_;
  if (!chat.variables_json.empty()) {
    const Value given = value_of(parse_json(chat.variables_json, "the template's variables"));
    if (!given.is(Value::Kind::dict)) reject("the template's variables must be a JSON object");
    for (const auto& [name, value] : given.dict().entries()) variables.set(name, value);
  }
  const jinja::Template& chosen = choose(variables.find_name("tools")->is_given());

  List messages = read_messages(chat.messages_json);
  std::string last_text;
  if (chat.continue_final_message) {
    if (chat.add_generation_prompt) cannot_continue("so is add_generation_prompt; set it to false");
    messages.back() = with_open_end(messages.back(), "content", last_text);
  }
  variables.set("messages", std::move(messages));
  variables.set("add_generation_prompt", chat.add_generation_prompt);

  const std::string prompt = chosen.render(variables, steps);
  return chat.continue_final_message ? cut_at_open_end(prompt, last_text) : prompt;
}

}  // namespace lockstep::text
