#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

#include "parallel/transport/communicator.h"

namespace lockstep {

/// The size of the zeroed, page-aligned region through which `ranks` ranks of one host talk.
size_t shared_region_bytes(int ranks);

/// A host communicator over a region that every rank has mapped. A waiting rank sleeps on a futex,
/// and calls `poll`, which may throw, four times a second.
std::unique_ptr<Communicator> make_shared_memory_communicator(std::shared_ptr<void> region,
                                                              int rank, int size,
                                                              std::function<void()> poll);

/// Maps a region from a shared-memory file, or with -1 for this process alone. Null on failure.
std::shared_ptr<void> map_shared_region(int descriptor, size_t bytes);

/// One host communicator for each of `ranks` threads.
std::vector<std::unique_ptr<Communicator>> make_thread_communicators(
    int ranks, const std::function<void(int rank)>& poll = [](int) {});

}  // namespace lockstep
