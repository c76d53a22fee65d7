#pragma once

#include "runtime/grammar/regex/automaton.h"

namespace lockstep::grammar {

// These turn an automaton over characters into one over bytes. Each text has one spelling.

// Calls stay as they are.
Dfa as_utf8(const Dfa& texts, Budget& budget);

// With quotes, and with only the escapes that JSON requires. A control character that has no short
// escape is offered only where nothing else would do.
Dfa as_json_strings(const Dfa& texts, Budget& budget);

}  // namespace lockstep::grammar
