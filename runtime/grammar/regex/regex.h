#pragma once

#include <string_view>

#include "runtime/grammar/regex/automaton.h"
#include "runtime/grammar/regex/regex_parser.h"

namespace lockstep::grammar {

// The texts that match as a whole.
Dfa matching(std::string_view regex, Budget& budget);
Dfa matching(const Regex& regex, Budget& budget);

// The texts that hold a match, as JSON Schema's `pattern` means it.
Dfa containing(std::string_view regex, Reading reading, Budget& budget);

}  // namespace lockstep::grammar
