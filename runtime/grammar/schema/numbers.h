#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/grammar/regex/automaton.h"

namespace lockstep::grammar {

// Holds every double and every 64-bit integer.
using Number = long double;

struct Bound {
  Number value = 0;
  bool exclusive = false;
  auto operator<=>(const Bound&) const = default;
};

// A set of numbers, as a validator sees them: integers exactly, and the rest rounded to doubles.
struct NumberLimits {
  std::optional<Bound> low;
  std::optional<Bound> high;
  std::vector<Number> multiple_of;
  std::vector<Number> not_multiple_of;  // Integers.

  void narrow(const NumberLimits& other);
  bool bounds_cross() const;
  bool is_one_value() const { return low && high && low->value == high->value; }
  bool admits(Number value) const;
  auto operator<=>(const NumberLimits&) const = default;
};

struct NumberForms {
  bool integers = true;
  bool fractions = true;
  bool one_spelling = false;  // No exponent and no trailing zeros.
  auto operator<=>(const NumberForms&) const = default;
};

bool is_integer(Number value);
// The shortest that reads back the same, with no exponent.
std::string decimal(Number value);

// JSON numbers within the limits. Their digits are bounded.
Dfa numbers(const NumberLimits& limits, NumberForms forms, Budget& budget);

}  // namespace lockstep::grammar
