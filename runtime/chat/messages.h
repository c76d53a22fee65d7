#pragma once

#include <string>
#include <string_view>

#include "core/json.h"
#include "runtime/chat/template_traits.h"

namespace lockstep::chat {

/// Checks OpenAI's messages, and gives them in one form. No key is null, and arguments are objects.
/// `content` is a string, or a list of them where there were parts and the template reads parts.
Json read_messages(std::string_view json, const TemplateTraits& traits);

/// The content of such a message, as one string.
std::string text_of(const Json& message);

/// Rejects JSON that has too many values to send through a template.
void check_value_count(std::string_view json, const std::string& field);

}  // namespace lockstep::chat
