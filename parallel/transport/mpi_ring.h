#pragma once

#include <mpi.h>

#include "parallel/transport/ring.h"

namespace lockstep {

/// A ring over a duplicate of `parent`, in which each rank sends to the one before.
std::unique_ptr<Ring> make_mpi_ring(MPI_Comm parent, std::function<void()> poll);

}  // namespace lockstep
