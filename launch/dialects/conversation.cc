#include "launch/dialects/conversation.h"

#include <algorithm>
#include <map>

namespace lockstep::dialects {
namespace {

constexpr std::string_view kBetweenMessages = "\n\n";

/// These APIs pair a result with its call by id, and most templates by order.
void put_results_in_order(Json::array_t& messages) {
  const auto is_result = [](const Json& message) { return message["role"] == "tool"; };
  for (auto next = messages.begin(); next != messages.end();) {
    const Json& message = *next++;
    if (!message.contains("tool_calls")) continue;
    std::map<Json, size_t> places;
    for (const Json& call : message["tool_calls"]) places.emplace(call["id"], places.size());
    const auto place_of = [&](const Json& result) {
      const auto found = places.find(result["tool_call_id"]);
      return found == places.end() ? places.size() : found->second;
    };
    std::stable_sort(next, std::find_if_not(next, messages.end(), is_result),
                     [&](const Json& a, const Json& b) { return place_of(a) < place_of(b); });
  }
}

}  // namespace

void join(std::string& text, std::string_view more, std::string_view separator) {
  if (!text.empty() && !more.empty()) text += separator;
  text += more;
}

bool Conversation::ends_with(const char* role) const {
  return !messages_.empty() && messages_.back()["role"] == role;
}

Json& Conversation::turn_of(const char* role) {
  if (!ends_with(role)) messages_.push_back({{"role", role}, {"content", ""}});
  return messages_.back();
}

void Conversation::append(Json& message, std::string_view text) {
  auto& content = message["content"].get_ref<std::string&>();
  join(content, std::exchange(pending_, {}), kBetweenMessages);
  join(content, text, kBetweenMessages);
}

Json& Conversation::assistant() {
  if (!pending_.empty()) add_user({});
  return turn_of("assistant");
}

void Conversation::add_system(std::string_view text) {
  if (text.empty()) return;
  if (ends_with("assistant")) return join(pending_, text, kBetweenMessages);
  append(messages_.empty() ? turn_of("system") : messages_.back(), text);
}

void Conversation::add_user(std::string_view text) { append(turn_of("user"), text); }

void Conversation::add_result(const std::string& call_id, std::string_view text) {
  messages_.push_back({{"role", "tool"}, {"tool_call_id", call_id}, {"content", ""}});
  append(messages_.back(), text);
}

void Conversation::add_answer(std::string_view text) {
  join(assistant()["content"].get_ref<std::string&>(), text);
}

void Conversation::add_reasoning(std::string_view text) {
  if (text.empty()) return;
  Json& reasoning = assistant()["reasoning_content"];
  if (reasoning.is_null()) reasoning = "";
  join(reasoning.get_ref<std::string&>(), text);
}

void Conversation::add_call(const std::string& id, const std::string& name, const Json& arguments) {
  assistant()["tool_calls"].push_back(
      {{"id", id}, {"type", "function"}, {"function", {{"name", name}, {"arguments", arguments}}}});
}

Json Conversation::take() {
  if (!pending_.empty()) add_user({});
  put_results_in_order(messages_.get_ref<Json::array_t&>());
  return std::move(messages_);
}

}  // namespace lockstep::dialects
