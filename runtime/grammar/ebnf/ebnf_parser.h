#pragma once

#include <string_view>
#include <vector>

#include "runtime/grammar/regex/regex_parser.h"

namespace lockstep::grammar {

// The body of each rule, with `root` first. Where one names rule i, it has the character
// `first_call + i`. It refuses a grammar that is malformed, with the line.
std::vector<Regex> parse_ebnf(std::string_view source, Budget& budget);

}  // namespace lockstep::grammar
