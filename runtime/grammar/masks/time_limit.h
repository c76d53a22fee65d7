#pragma once

#include <memory>

#include "runtime/grammar/grammar.h"

namespace lockstep::grammar {

// With an ambiguous grammar, each token costs more than the one before, without bound. A matcher of
// the result throws `Error` once it takes too much CPU time, so that it cannot keep a thread.
std::shared_ptr<const Grammar> with_time_limit(std::shared_ptr<const Grammar> grammar);

}  // namespace lockstep::grammar
