#pragma once

#include <exception>
#include <optional>
#include <string_view>

#include "launch/dialects/response_store.h"
#include "launch/openai/dialect.h"

namespace lockstep::dialects {

inline constexpr std::string_view kAnswerRoutes =
    "/v1/completions, /v1/chat/completions, /v1/responses or /v1/messages";

/// Nothing unless the path is one of those.
std::optional<openai::Dialect> dialect_at(std::string_view path, Shelf shelf = {});

/// Whether the path belongs to Anthropic's API, be it a route or not.
bool is_anthropics(std::string_view path);

/// In the shape of the API that the path belongs to.
openai::Reply error_reply(std::string_view path, const std::exception& error);

}  // namespace lockstep::dialects
