# Communicators on host memory, what ranks agree on through them, and the watchdog.
lockstep_part(host_ranks
  SOURCES transport/agreement.cc transport/device_module.cc transport/paced_communicator.cc
          transport/ring.cc transport/shared_memory.cc
          world/links.cc world/placement.cc world/processes.cc
          world/watch/pulse_history.cc world/watch/shared_lifeline.cc world/watch/vitals.cc
          world/watch/watchdog.cc
  LINK lockstep_core lockstep_host)
# The sums of the all-reduce need the vectoriser.
set_source_files_properties(transport/shared_memory.cc PROPERTIES COMPILE_OPTIONS -O3)

if(LOCKSTEP_MPI)
  find_package(MPI REQUIRED COMPONENTS C)
  target_sources(lockstep_host_ranks PRIVATE
    transport/mpi_communicator.cc transport/mpi_ring.cc
    world/mpi_lifeline.cc world/mpi_processes.cc)
  target_compile_definitions(lockstep_host_ranks PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
  target_link_libraries(lockstep_host_ranks PRIVATE MPI::MPI_C)
else()
  target_sources(lockstep_host_ranks PRIVATE world/without_mpi.cc)
endif()

# A checkpoint's tensors, and the formats that they are stored in.
lockstep_part(codecs
  FOLDERS weights/codecs
  SOURCES weights/module_names.cc weights/module_tensors.cc weights/weight_scheme.cc
          weights/weight_source.cc
  LINK lockstep_checkpoint lockstep_text PkgConfig::xxhash)

lockstep_part(parallel
  SOURCES weights/expert_weights.cc weights/layers.cc weights/module_reader.cc
          weights/random_codes.cc weights/shard_plan.cc weights/weights.cc
  LINK lockstep_host_ranks lockstep_codecs)

add_subdirectory(transport/cuda)
