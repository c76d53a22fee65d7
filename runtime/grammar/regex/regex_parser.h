#pragma once

#include <string_view>
#include <vector>

#include "runtime/grammar/regex/automaton.h"

namespace lockstep::grammar {

// ECMAScript, Python and Rust disagree about `\d`, `\w`, `\s`, `.` and `$`. `narrow` takes the
// texts that all of them match, and `wide` at least those that any of them does.
enum class Reading { narrow, wide };

struct Regex {
  enum class Kind { characters, sequence, choice, repeat, ahead, not_ahead, start, end };
  using Ranges = std::vector<std::pair<char32_t, char32_t>>;

  static Regex any_of(Ranges ranges);
  static Regex repeated(Regex part, Count count);

  Kind kind = Kind::sequence;
  Ranges characters;
  std::vector<Regex> parts;
  Count count;
};

// The characters that are in none of the ranges.
Regex::Ranges complement(Regex::Ranges ranges);

// Refuses what is malformed or not regular, naming `budget.subject`.
Regex parse_regex(std::string_view source, Reading reading, Budget& budget);

}  // namespace lockstep::grammar
