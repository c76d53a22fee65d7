#pragma once

#include <string_view>

#include "runtime/grammar/schema/rules.h"

namespace lockstep::grammar {

struct Surroundings {
  bool after_text = false;   // A space or up to two line breaks may come first.
  std::string_view closing;  // It may follow an object, after a space or a line break.
};

// The JSON texts that we offer for a schema, all of which are valid.
Rules json_rules(std::string_view schema, const Surroundings& around, Budget& budget);

}  // namespace lockstep::grammar
