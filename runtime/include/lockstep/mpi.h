#pragma once

// For a host that owns MPI. This header includes none of MPI's, and may come before or after them.

#include <lockstep/export.h>
#include <lockstep/job.h>

#include <cstddef>
#include <memory>

namespace lockstep {

/// Like the template below, from the address and the size of an `MPI_Comm`.
LOCKSTEP_API std::shared_ptr<Job> job_from_mpi(const void* comm, size_t bytes);

/// A job for `EngineOptions::job`, whose ranks are those of an `MPI_Comm`. They all call this
/// together. It duplicates the communicator, so the host may go on using it, or free it. The job
/// neither starts nor ends MPI: destroy its engines, and then it, before `MPI_Finalize`.
template <typename Comm>
std::shared_ptr<Job> job_from_mpi(Comm comm) {
  // NOLINTNEXTLINE(bugprone-sizeof-expression): a handle.
  return job_from_mpi(static_cast<const void*>(&comm), sizeof(Comm));
}

/// The same, from a communicator's Fortran handle, as `MPI_Comm_c2f` or mpi4py's `py2f` gives it.
LOCKSTEP_API std::shared_ptr<Job> job_from_fortran(int handle);

}  // namespace lockstep
