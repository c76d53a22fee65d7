#pragma once

#include <string>

#include "core/json.h"
#include "runtime/calls/call_format.h"

namespace lockstep::chat {

/// A message's `tool_calls`, whose arguments are objects, as a model would write them.
std::string write_calls(const CallFormat& format, const Json& calls);

/// A call with placeholders, which shows a model the format.
std::string write_example(const CallFormat& format);

}  // namespace lockstep::chat
