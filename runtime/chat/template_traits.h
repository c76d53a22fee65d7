#pragma once

#include <lockstep/tokenizer.h>

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "runtime/calls/call_format.h"
#include "runtime/calls/reasoning_format.h"

namespace lockstep::chat {

/// What a chat template does with messages and tools, as found by rendering sample conversations.
struct TemplateTraits {
  /// Whether it wants `content` as a list of parts. Roles that were not tried go by the user's.
  bool reads_parts(std::string_view role) const {
    auto found = parts_by_role.find(role);
    if (found == parts_by_role.end()) found = parts_by_role.find("user");
    return found != parts_by_role.end() && found->second;
  }
  /// For the calls that we write into a prompt.
  const CallFormat& written_calls() const { return calls ? *calls : hermes_format(); }

  std::map<std::string, bool, std::less<>> parts_by_role;
  bool knows_developer = false;
  bool shows_system = false;
  bool shows_tools = false;
  bool shows_calls = false;
  bool shows_results = false;
  bool text_arguments = false;    ///< It takes a call's arguments as a string, and not an object.
  bool short_ids = false;         ///< It insists on ids of `kShortId` characters.
  bool single_calls = false;      ///< It refuses or drops a message's second call.
  bool thinking_or_text = false;  ///< It refuses a call that has both beside it.
  bool thinking_parts = false;    ///< It reads reasoning from a part of the content, of that type.
  /// Null if it writes calls in a form that we cannot read.
  const CallFormat* calls = &hermes_format();
  const ReasoningFormat* reasoning = nullptr;  ///< Null if it has no sign of any.
};

TemplateTraits probe_template(const Tokenizer& tokenizer);

}  // namespace lockstep::chat
