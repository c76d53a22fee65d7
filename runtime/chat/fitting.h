#pragma once

#include <set>
#include <string>

#include "core/json.h"
#include "runtime/chat/template_traits.h"

namespace lockstep::chat {

/// The changes that one conversation needs, beyond those that the template's traits call for,
/// before the template takes it whole. The sets hold places among its messages.
struct Repairs {
  bool complete_tools = false;  ///< Each tool gets the keys that OpenAI lets it leave out.
  bool join_parts = false;
  bool merge_systems = false;     ///< The system messages at the start become one.
  bool users_to_results = false;  ///< A user's message right after a result joins it.
  bool calls_as_text = false;     ///< And results too.
  std::set<size_t> to_user;       ///< System messages that join a user's.
  std::set<size_t> before_calls;  ///< Messages whose text and calls are not both shown.

  bool operator==(const Repairs&) const = default;
};

/// Also true of a developer's message.
bool is_system(const Json& message);

/// Gives the result of `read_messages` as the template expects it. Calls and results that it would
/// drop become text. `instructions` join the system message, or the first if there can be none.
Json fit_messages(Json messages, const TemplateTraits& traits, const Repairs& repairs,
                  const std::string& instructions);

Json fit_tools(Json tools, const Repairs& repairs);

}  // namespace lockstep::chat
