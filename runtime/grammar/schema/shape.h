#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/json.h"
#include "runtime/grammar/regex/automaton.h"
#include "runtime/grammar/regex/regex_parser.h"
#include "runtime/grammar/schema/numbers.h"

namespace lockstep::grammar {

// A subschema that a value must satisfy, or a literal that it must equal.
struct Term {
  const Json* node;
  bool is_literal = false;
  bool is_negated = false;  // The value must not.
  auto operator<=>(const Term&) const = default;
};

// All of them must hold. They keep the schema's order, so that nothing depends on addresses.
using Terms = std::vector<Term>;

void add_terms(Terms& terms, const Terms& more);

// What one subschema says of an object's values, by key.
struct Members {
  struct Pattern {
    Dfa surely;  // The keys that it matches in every dialect.
    Dfa maybe;
    Term value;
  };

  std::vector<std::string> names;
  std::map<std::string, Term> named;
  std::vector<Pattern> patterns;
  std::optional<Term> others;
};

// A set of JSON values that needs no choice. Each limit applies to its own type only.
struct Shape {
  enum Type : unsigned {
    null = 1,
    yes = 2,
    no = 4,
    integer = 8,
    fraction = 16,
    string = 32,
    array = 64,
    object = 128,
    number = integer | fraction,
    any = 255,
  };

  unsigned types = any;

  NumberLimits numbers;
  const Json* has_multiples = nullptr;  // A subschema with a `multipleOf`.

  Count length;
  std::shared_ptr<const Dfa> texts;  // Null for any.

  Count item_count;
  std::vector<Terms> first_items;
  Terms other_items;
  const Json* unique_items = nullptr;  // The subschema that asks for them.

  Count member_count;
  const Json* counts_members = nullptr;  // The subschema with the minimum.
  std::vector<std::shared_ptr<const Members>> members;
  std::vector<std::pair<std::string, Term>> member_terms;  // More, for keys that are required.
  std::vector<std::string> required;
  std::vector<std::string> forbidden;
  Terms keys;

  const Terms& item(size_t index) const;
  // A narrow reading has every term that might apply to that key, and a wide one those that must.
  Terms member(const std::string& key, Reading reading) const;
  bool declares(const std::string& key) const;
  // Those that it declares, each once, in the schema's order.
  std::vector<std::string> named_keys() const;
  // What a copy costs, in a budget's steps.
  int64_t weight() const;
};

// The values that are in any of them.
using Shapes = std::vector<Shape>;

// Shapes with no type left are dropped.
Shapes both(const Shapes& a, const Shapes& b, Budget& budget);

}  // namespace lockstep::grammar
