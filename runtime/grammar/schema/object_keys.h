#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/grammar/schema/schema.h"

namespace lockstep::grammar {

// The keys that an object's `propertyNames` admits. Left out for any.
std::optional<Dfa> allowed_keys(const Shape& shape, Schema& schema, Budget& budget);

// Keys beyond the declared ones, whose values have the same terms.
struct ExtraKeys {
  std::optional<Dfa> keys;  // Left out for any.
  Terms value;
};

// The allowed keys that are not taken. Where properties are declared, these are offered only if the
// schema speaks of them, or if they are needed to reach `minProperties`.
std::vector<ExtraKeys> extra_keys(const Shape& shape, const std::vector<std::string>& taken,
                                  const std::optional<Dfa>& allowed, bool needed, Schema& schema,
                                  Budget& budget);

}  // namespace lockstep::grammar
