#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/grammar/schema/schema.h"

namespace lockstep::grammar {

// Keys beyond the declared ones, whose values have the same terms.
struct ExtraKeys {
  std::optional<Dfa> keys;  // Left out for any.
  Terms value;
};

struct ObjectKeys {
  std::vector<std::string> declared;  // Those that it may have, in the schema's order.
  // Where properties are declared, others are offered only if the schema speaks of them, or if they
  // are needed to reach `minProperties`.
  std::vector<ExtraKeys> extra;
};

ObjectKeys keys_of(const Shape& shape, Schema& schema, Budget& budget);

}  // namespace lockstep::grammar
