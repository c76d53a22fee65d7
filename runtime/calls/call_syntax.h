#pragma once

#include <string_view>

namespace lockstep::chat {

inline constexpr std::string_view kThink = "<think>";
inline constexpr std::string_view kThinkEnd = "</think>";

/// How calls stand in an answer. A tag has its only '<' at its start.
struct CallSyntax {
  std::string_view name;  ///< As --tool-call-parser takes it.
  std::string_view open;
  std::string_view close;
  std::string_view arguments_key = "arguments";  ///< The usual one. Either is read.
  bool bare = false;         ///< A call that starts the answer, or follows one, needs no tag.
  std::string_view before;   ///< What may stand before the first call, besides white space.
  std::string_view after;    ///< And after each.
  bool constrained = false;  ///< The text is sure to be calls, so arguments need not be held.
};

inline constexpr CallSyntax kHermes{
    .name = "hermes", .open = "<tool_call>", .close = "</tool_call>"};
inline constexpr CallSyntax kLlama3{.name = "llama3_json",
                                    .open = "<|python_tag|>",
                                    .arguments_key = "parameters",
                                    .bare = true,
                                    .after = ";,"};
/// What a constraint lets through: only calls, or else a call or an answer in JSON.
inline constexpr CallSyntax kOnlyCalls{
    .bare = true, .before = "[", .after = ",]", .constrained = true};
inline constexpr CallSyntax kCallOrJson{.bare = true};

/// Null if there is no such format.
inline const CallSyntax* find_syntax(std::string_view name) {
  if (name == kHermes.name) return &kHermes;
  return name == kLlama3.name || name == "llama4_json" ? &kLlama3 : nullptr;
}

}  // namespace lockstep::chat
