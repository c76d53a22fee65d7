#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>

#include "runtime/grammar/schema/difference.h"

namespace lockstep::grammar {

// Reads a JSON Schema's keywords into shapes, one level of the value at a time. It refuses a
// keyword that is malformed or that it cannot enforce, with its place.
class Schema {
 public:
  Schema(std::string_view text, Budget& budget);
  ~Schema();

  Terms root() const { return {{document_.get()}}; }

  // Every value in a narrow reading is valid, and every valid value is in a wide one.
  Shapes shapes(const Terms& terms, Reading reading = Reading::narrow);

  // Such as `"pattern" at #/properties/code`.
  std::string name(const Json& node, std::string_view keyword) const;

 private:
  class Reader;
  struct Parent {
    const Json* node;
    std::string key;
  };

  static Extent whole_extent(Reading reading) {
    return reading == Reading::wide ? Extent::all : Extent::most;
  }

  void note_parents(const Json& node);
  const Shapes& expand(Term term, Reading reading);
  // Of a literal, or a subschema that is an object. Only `expand` remembers the result.
  Shapes read(Term term, Reading reading);
  const Json& resolve(const Json& node, const std::string& reference);
  // Whether a validator of the draft that `$schema` names would skip that keyword there.
  bool skips(const Json& node, std::string_view keyword) const;

  // The values of `shapes` that do not satisfy `other`.
  Shapes excluding(Shapes shapes, Term other, Extent extent);
  bool contradictory(const Terms& terms);
  // Those with a required key that can have no value.
  void drop_impossible_objects(Shapes& shapes);

  Budget& budget_;
  std::unique_ptr<const Json> document_;
  int draft_ = 2020;
  std::unordered_map<const Json*, Parent> parents_;
  std::map<Terms, bool> contradictory_;
  std::map<std::pair<Term, Reading>, Shapes> expanded_;
  std::set<std::pair<Term, Reading>> expanding_;
};

}  // namespace lockstep::grammar
