#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace lockstep::grammar {

class Budget;

// Marks a member of a schema's own `$defs` that need only be enforced as far as it can be. Such a
// definition describes an object, and refers to no other.
inline constexpr const char* loose_keyword = "x-best-effort";

// The schema, less the keywords of such definitions that cannot be enforced. It refuses one that is
// malformed. `new_budget` gives a budget of so many steps.
std::string loosened(std::string_view schema, const std::function<Budget(int64_t)>& new_budget);

}  // namespace lockstep::grammar
