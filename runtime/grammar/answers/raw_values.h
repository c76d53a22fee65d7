#pragma once

#include <map>
#include <string_view>

#include "runtime/calls/pattern.h"
#include "runtime/grammar/schema/json_rules.h"
#include "runtime/grammar/schema/network.h"

namespace lockstep::grammar {

// Rules for the parameters of a format in which a string stands raw, up to a closing marker. They
// offer no text that `ValueReader` would take for another value than was meant.
class RawValues {
 public:
  RawValues(ValueRules& values, Budget& budget) : values_(values), budget_(budget) {}

  // The value that `slot` stands for, and `close` after it. The parser goes by `types`.
  int rule(const Terms& terms, unsigned types, const chat::Part& slot, std::string_view close);

 private:
  void add_string(Network& net, const Shape& shape, unsigned other_types, std::string_view pad,
                  std::string_view close);
  // The strings that would be read as one of these types.
  const Dfa& lookalikes(unsigned types);

  ValueRules& values_;
  Budget& budget_;
  int character_ = 0;
  std::map<unsigned, Dfa> lookalikes_;
  std::map<Dfa, int> strings_;
};

}  // namespace lockstep::grammar
