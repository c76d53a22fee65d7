#pragma once

#include <string>
#include <string_view>

#include "runtime/grammar/regex/automaton.h"

namespace lockstep::grammar {

// How strings and keys are spelt. With neither field set, as in JSON. The functions take automata
// over characters, and give them over bytes.
struct Notation {
  std::string_view quote;   // Strings stand raw between two of these, and keys are bare and sorted.
  std::string_view barred;  // No string holds it.

  bool is_raw() const { return !quote.empty(); }
  std::string_view string_quote() const { return is_raw() ? quote : "\""; }

  Dfa strings(const Dfa& texts, Budget& budget) const;
  Dfa keys(const Dfa& texts, Budget& budget) const;
  // In all the spellings that it has.
  Dfa any_string(bool may_be_empty, Budget& budget) const;
  // One of a string whose characters are counted. It is none that could begin a marker.
  Dfa character(Budget& budget) const;
};

// A regex for these bytes, each taken for a character.
std::string bytes_regex(std::string_view bytes);
// The runs of bytes in which such a regex finds no match.
Dfa bytes_avoiding(std::string_view regex, Budget& budget);
Dfa without_empty(const Dfa& texts, Budget& budget);
// Each text between `open` and `close`. The first byte of `close` comes only once in it.
Dfa enclosed(std::string_view open, const Dfa& bytes, std::string_view close, Budget& budget);

}  // namespace lockstep::grammar
