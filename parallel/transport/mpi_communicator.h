#pragma once

#include <mpi.h>

#include <functional>
#include <memory>

#include "parallel/transport/communicator.h"

namespace lockstep {

/// A host communicator over a duplicate of `parent`. A long wait calls `poll`, which may throw.
std::unique_ptr<Communicator> make_mpi_communicator(MPI_Comm parent, std::function<void()> poll);

}  // namespace lockstep
