#pragma once

#include <functional>

#include "runtime/grammar/schema/shape.h"

namespace lockstep::grammar {

// Whether no value satisfies all of some terms. It may say no when in doubt.
using Contradictory = std::function<bool(const Terms&)>;

// How much of a difference is wanted. Shapes cannot always hold it exactly.
enum class Extent {
  plainest,  // Only values within it, in few shapes: objects that differ in the plainest way.
  most,      // Only values within it, and as many as can be.
  all,       // Every value within it, and perhaps others.
};

// The values in `a` that are not in `b`. For `all`, `b` must be a narrow reading, and else wide.
Shapes without(const Shape& a, const Shape& b, Extent extent, const Contradictory& contradictory,
               Budget& budget);

}  // namespace lockstep::grammar
