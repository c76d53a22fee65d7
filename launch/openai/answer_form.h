#pragma once

#include <lockstep/request.h>

#include <string>
#include <string_view>

#include "core/fields.h"

namespace lockstep::openai {

/// The constraint in OpenAI's `response_format` or vLLM's `structured_outputs`, if there is one.
StructuredOutputs read_answer_form(const Fields& body);

/// The field to blame for a constraint that does not compile, given the refusal's message.
std::string field_behind_form(const Fields& body, std::string_view message);

}  // namespace lockstep::openai
