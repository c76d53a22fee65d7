#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "launch/openai/dialect.h"

namespace lockstep::dialects {

/// Reads another API's body by restating it as a chat's. The fields that it does not restate, such
/// as `temperature` or `cache_salt`, mean what they do in a chat.
class Translation : public openai::Reader {
 public:
  [[noreturn]] void blame(const Error& error) const final;

 protected:
  /// `unsupported` is as for `refuse_fields`, and `conversation` is the field that has the
  /// messages.
  Translation(const Fields& body, const Json& unsupported, std::string conversation);

  /// Gives a field of the chat, which errors then call `sent_as`.
  void restate(const std::string& field, Json value, const std::string& sent_as);
  /// `function` is as in a chat's tool, and was read from `tool` and its member `schema_key`.
  void add_tool(Json function, const Fields& tool, std::string_view schema_key);
  void set_schema(const Fields& format);
  /// Tells the chat template, unless `chat_template_kwargs` does.
  void set_thinking(bool on);

  /// `max_tokens` gives way to the context. Agents ask for more than most models have.
  openai::ParsedRequest parse_chat(const openai::Model& model, std::optional<int> max_tokens) const;

  const Fields& body() const { return body_; }
  Json& chat() { return chat_; }

 private:
  Fields fields() const { return Fields(chat_).over(body_); }
  [[noreturn]] void throw_renamed(const Error& error) const;

  Fields body_;
  std::string conversation_;
  Json chat_;
  std::vector<std::pair<std::string, std::string>> names_;  ///< The chat's, and the client's.
};

/// The name, description and `strict` of a tool, with its member `schema_key` as the parameters.
Json function_of(const Fields& tool, std::string_view schema_key);

/// A named tool, as in a chat's `tool_choice`.
Json choice_of(const std::string& name);

}  // namespace lockstep::dialects
