#pragma once

#include <lockstep/job.h>

#include "parallel/world/processes.h"

namespace lockstep {

/// A job's processes; null if it is this one process alone.
Processes* processes_of(const Job* job);

/// With whom a job shares this host. A host's communicator may hold only some of the processes
/// here; any other job holds them all, and so needs to allow for nobody else.
Neighbours neighbours_of(const Job* job);

}  // namespace lockstep
