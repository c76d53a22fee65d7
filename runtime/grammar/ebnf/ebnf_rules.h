#pragma once

#include <string_view>

#include "runtime/grammar/schema/rules.h"

namespace lockstep::grammar {

// Exactly the texts of a grammar in EBNF, as leaves that may call each other.
Rules ebnf_rules(std::string_view source, Budget& budget);

}  // namespace lockstep::grammar
