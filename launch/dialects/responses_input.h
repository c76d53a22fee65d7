#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "core/fields.h"
#include "launch/dialects/response_store.h"

namespace lockstep::dialects {

/// A request's `input`, after all that its `previous_response_id` stands for. As at OpenAI, that
/// takes in no earlier `instructions`. It is `{"messages", "tools"}`: a chat's messages, and the
/// tools that items have added.
Json read_history(const Fields& body, const Shelf& shelf);

/// The name by which the model knows a tool.
std::string function_name(std::string_view space, std::string_view name);

}  // namespace lockstep::dialects
