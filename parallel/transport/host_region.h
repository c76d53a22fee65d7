#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "parallel/transport/communicator.h"

namespace lockstep {

/// A region that every rank has mapped, or null if one could not, as on another host. Its file has
/// a name only while all ranks are in this function.
std::shared_ptr<void> share_region(Communicator& ranks, size_t bytes);

/// A communicator over shared memory if these ranks have any, and otherwise the one given.
std::unique_ptr<Communicator> prefer_shared_memory(std::unique_ptr<Communicator> ranks,
                                                   std::function<void()> poll);

}  // namespace lockstep
