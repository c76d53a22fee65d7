#pragma once

// Anthropic's Messages API.

#include <exception>
#include <memory>
#include <string>
#include <string_view>

#include "launch/openai/dialect.h"

namespace lockstep::dialects {

openai::Dialect messages_dialect();

/// The reply of /v1/messages/count_tokens. Throws `Error` if the body is at fault.
std::string count_tokens(const openai::Model& model, std::string_view body);

/// `{"type": "error", "error": {"type", "message"}}`, with the status that a chat would get.
openai::Reply messages_error(const std::exception& error);

/// `fills_context` says that the request's `max_tokens` is all that the context had room for.
std::unique_ptr<openai::Writer> messages_writer(const openai::ParsedRequest& request,
                                                const std::string& request_id, bool fills_context);

}  // namespace lockstep::dialects
