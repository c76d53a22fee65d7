#pragma once

#include <lockstep/request.h>

#include <string>

#include "core/fields.h"

namespace lockstep::openai {

/// The constraint in OpenAI's `response_format` or vLLM's `structured_outputs`, if there is one.
StructuredOutputs read_answer_form(const Fields& body);

/// The field to blame for a constraint that does not compile.
std::string field_behind_form(const Fields& body);

}  // namespace lockstep::openai
