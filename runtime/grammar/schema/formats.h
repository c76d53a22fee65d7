#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "runtime/grammar/regex/automaton.h"

namespace lockstep::grammar {

// The usual spellings of a JSON Schema `format`, which may be fewer than all.
struct Format {
  std::string regex;
  int64_t max_length = unlimited;
};

std::optional<Format> find_format(std::string_view name);

}  // namespace lockstep::grammar
