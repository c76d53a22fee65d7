#pragma once

#include <memory>

#include "parallel/transport/gloo/network.h"
#include "parallel/world/watch/lifeline.h"

namespace lockstep {

/// A lifeline of short messages. All ranks call this together. It notices a death at once.
std::unique_ptr<Lifeline> make_gloo_lifeline(Network& network);

}  // namespace lockstep
