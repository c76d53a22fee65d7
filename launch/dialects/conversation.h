#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <utility>

#include "core/json.h"

namespace lockstep::dialects {

/// Stands for an image or a file in a tool's result. A refusal would end an agent's session for
/// good, since the result stays in its history.
inline constexpr std::string_view kUnseenResult =
    "[an image or a file, which this model cannot see]";

/// Appends `more`, after `separator` if neither text is empty.
void join(std::string& text, std::string_view more, std::string_view separator = "\n");

/// Gathers the pieces of a conversation into chat messages that any template takes: roles
/// alternate, and only the first message is a system's. A piece changes nothing before the last
/// message, so a conversation that grows keeps its cached prefix.
class Conversation {
 public:
  /// Goes on after such messages.
  explicit Conversation(Json messages = Json::array()) : messages_(std::move(messages)) {}

  /// After the start, it joins the nearest of the user's messages and the results.
  void add_system(std::string_view text);
  void add_user(std::string_view text);
  void add_result(const std::string& call_id, std::string_view text);

  void add_answer(std::string_view text);
  void add_reasoning(std::string_view text);
  /// `arguments` is an object, or its text.
  void add_call(const std::string& id, const std::string& name, const Json& arguments);

  Json take();

 private:
  bool ends_with(const char* role) const;
  /// The last message if it has that role, or else a new one.
  Json& turn_of(const char* role);
  Json& assistant();
  void append(Json& message, std::string_view text);

  Json messages_;
  std::string pending_;  ///< A system's text that has followed the assistant's.
};

}  // namespace lockstep::dialects
