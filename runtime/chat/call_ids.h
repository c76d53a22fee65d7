#pragma once

#include <string>
#include <string_view>

#include "core/json.h"
#include "runtime/calls/call_format.h"

namespace lockstep::chat {

inline constexpr size_t kShortId = 9;

/// For a call of `name` that has `index` others before it in the conversation.
std::string new_call_id(const CallFormat& format, std::string_view name, int index);

/// Gives the calls in some messages, and their results, the ids that a model expects.
void fit_ids(Json& messages, CallFormat::Ids ids);

}  // namespace lockstep::chat
