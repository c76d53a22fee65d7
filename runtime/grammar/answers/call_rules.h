#pragma once

#include <string_view>
#include <vector>

#include "runtime/calls/call_format.h"
#include "runtime/grammar/schema/rules.h"

namespace lockstep::grammar {

struct CallRules {
  Rules rules;             // The root is a network.
  std::vector<int> whole;  // Its states in which only a closing tag is left to come.
};

// One call, or with `parallel` several in a row, which the format's parser reads as valid ones.
// `schema` is that of an object with a tool's "name", as a `const`, and its arguments.
CallRules call_rules(const chat::CallFormat& format, std::string_view schema, bool parallel,
                     Budget& budget);

}  // namespace lockstep::grammar
