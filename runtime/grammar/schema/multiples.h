#pragma once

#include "runtime/grammar/schema/numbers.h"

namespace lockstep::grammar {

// Validators divide in floating point, where 0.3 is no multiple of 0.1. With this divisor, that
// never happens.
bool divides_exactly(Number divisor);

// The decimal texts that are exact multiples.
Dfa multiples_of(Number divisor, Budget& budget);

// Every multiple within the limits that validators accept, if the bounds leave few enough to try.
std::optional<Dfa> listed_multiples(Number divisor, const NumberLimits& limits, NumberForms forms,
                                    Budget& budget);

// Among the exact multiples, these texts are sure to be accepted too. They are most of those.
Dfa surely_divided(Number divisor, Budget& budget);

}  // namespace lockstep::grammar
