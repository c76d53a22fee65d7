#pragma once

#include <lockstep/request.h>

#include <functional>
#include <string_view>
#include <vector>

#include "runtime/grammar/schema/rules.h"

namespace lockstep::grammar {

// Refuses a `calls` or a `reasoning` that names no format, or does not go with the rest.
void check_formats(const StructuredOutputs& outputs);

// The markers of those formats.
std::vector<std::string_view> markers_of(const StructuredOutputs& outputs);

// The rules for a whole text: its reasoning, its calls and its content. `content_rules` gives those
// for a form that has no more than content.
Rules answer_rules(const StructuredOutputs& outputs,
                   const std::function<Rules(const StructuredOutputs&)>& content_rules,
                   Budget& budget);

}  // namespace lockstep::grammar
