#pragma once

#include <string_view>

#include "runtime/grammar/rules.h"

namespace lockstep::grammar {

// The JSON texts that we offer for a schema, all of which are valid. `after_text` lets a space or
// up to two line breaks come first.
Rules json_rules(std::string_view schema, bool after_text, Budget& budget);

}  // namespace lockstep::grammar
