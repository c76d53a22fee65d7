#pragma once

#include <memory>
#include <string_view>

#include "runtime/grammar/schema/notation.h"
#include "runtime/grammar/schema/rules.h"
#include "runtime/grammar/schema/schema.h"

namespace lockstep::grammar {

// The JSON texts that we offer for a schema, all of which are valid. With `after_text`, a space or
// up to two line breaks may come first.
Rules json_rules(std::string_view schema, bool after_text, Budget& budget);

// Writes the rules for a schema's values, for a caller that has its own root to put them in.
class ValueRules {
 public:
  virtual ~ValueRules() = default;

  virtual Schema& schema() = 0;
  // The shapes that are offered.
  virtual Shapes shapes_of(const Terms& terms) = 0;
  // Each of these returns a rule.
  virtual int add(Rule rule) = 0;
  virtual int value(const Terms& terms) = 0;
  virtual int any_of(Shapes shapes) = 0;
  virtual Rules finish(Rule root) = 0;
};

std::unique_ptr<ValueRules> value_rules(std::string_view schema, const Notation& notation,
                                        Budget& budget);

}  // namespace lockstep::grammar
