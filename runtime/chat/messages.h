#pragma once

#include <string>
#include <string_view>

#include "core/json.h"
#include "runtime/chat/template_traits.h"

namespace lockstep::chat {

/// Checks OpenAI's messages, and gives them as the template expects them: `content` is one string,
/// and no key is null. Calls and results that it would drop become text, written in `syntax`.
Json read_messages(std::string_view json, const TemplateTraits& traits, const CallSyntax& syntax);

/// Adds to the system message, or to the first one if the template has no such thing.
void add_instructions(Json& messages, const std::string& text, const TemplateTraits& traits);

}  // namespace lockstep::chat
