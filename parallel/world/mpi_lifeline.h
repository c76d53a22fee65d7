#pragma once

#include <mpi.h>

#include <memory>

#include "parallel/world/watch/lifeline.h"

namespace lockstep {

/// A lifeline of short messages, over a duplicate of `parent`. It needs MPI_THREAD_MULTIPLE.
std::unique_ptr<Lifeline> make_mpi_lifeline(MPI_Comm parent);

}  // namespace lockstep
