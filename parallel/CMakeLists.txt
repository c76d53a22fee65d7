# Communicators on host memory, what ranks agree on through them, and the watchdog.
lockstep_part(host_ranks
  SOURCES agreement.cc device_module.cc paced_communicator.cc placement.cc processes.cc
          shared_memory.cc
          watch/pulse_history.cc watch/shared_lifeline.cc watch/vitals.cc watch/watchdog.cc
  LINK lockstep_core lockstep_host)
# The sums of the all-reduce need the vectoriser.
set_source_files_properties(shared_memory.cc PROPERTIES COMPILE_OPTIONS -O3)

if(LOCKSTEP_MPI)
  find_package(MPI REQUIRED COMPONENTS C)
  target_sources(lockstep_host_ranks PRIVATE
    mpi/mpi_communicator.cc mpi/mpi_lifeline.cc mpi/mpi_processes.cc)
  target_compile_definitions(lockstep_host_ranks PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
  target_link_libraries(lockstep_host_ranks PRIVATE MPI::MPI_C)
else()
  target_sources(lockstep_host_ranks PRIVATE mpi/absent.cc)
endif()

lockstep_part(parallel
  SOURCES layers.cc shard_plan.cc weight_source.cc weights.cc
  LINK lockstep_host_ranks lockstep_checkpoint PkgConfig::xxhash)

add_subdirectory(cuda)
