find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto)

# Communicators on host memory, what ranks agree on through them, and the watchdog.
lockstep_part(host_ranks
  SOURCES transport/agreement.cc transport/device_module.cc transport/host_region.cc
          transport/paced_communicator.cc transport/ring.cc transport/shared_memory.cc
          transport/socket.cc world/meeting/handshake.cc world/meeting/meeting.cc
          world/links.cc world/placement.cc world/processes.cc
          world/watch/pulse_history.cc world/watch/shared_lifeline.cc world/watch/vitals.cc
          world/watch/watchdog.cc
  LINK lockstep_core lockstep_host OpenSSL::Crypto)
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

if(LOCKSTEP_GLOO)
  # The system's does not mix with conda's compilers and libraries.
  get_filename_component(compilers ${CMAKE_CXX_COMPILER} DIRECTORY)
  if(EXISTS ${compilers}/../conda-meta)
    set(not_the_systems NO_CMAKE_SYSTEM_PATH NO_SYSTEM_ENVIRONMENT_PATH)
  endif()
  find_path(LOCKSTEP_GLOO_HEADERS gloo/transport/tcp/pair.h ${not_the_systems})
  find_library(LOCKSTEP_GLOO_LIBRARY gloo ${not_the_systems})
  # Its transport can be extended since 2021.
  if(LOCKSTEP_GLOO_HEADERS)
    file(STRINGS ${LOCKSTEP_GLOO_HEADERS}/gloo/transport/tcp/pair.h gloo_is_recent
         REGEX "virtual void handleReadWrite")
  endif()
endif()
if(LOCKSTEP_GLOO AND LOCKSTEP_GLOO_LIBRARY AND gloo_is_recent)
  target_sources(lockstep_host_ranks PRIVATE
    transport/gloo/communicator.cc transport/gloo/network.cc transport/gloo/pairs.cc
    transport/gloo/ring.cc world/gloo_lifeline.cc world/gloo_processes.cc)
  if(NOT EXISTS ${LOCKSTEP_GLOO_HEADERS}/gloo/common/memory.h)
    configure_file(transport/gloo/memory.h.in stand-in/gloo/common/memory.h COPYONLY)
  endif()
  target_include_directories(lockstep_host_ranks SYSTEM PRIVATE
    ${LOCKSTEP_GLOO_HEADERS} ${CMAKE_CURRENT_BINARY_DIR}/stand-in)
  target_link_libraries(lockstep_host_ranks PRIVATE ${LOCKSTEP_GLOO_LIBRARY})
  set(LOCKSTEP_HAS_GLOO ON PARENT_SCOPE)
elseif(LOCKSTEP_GLOO AND NOT LOCKSTEP_GLOO STREQUAL "AUTO")
  message(FATAL_ERROR "LOCKSTEP_GLOO needs Gloo of 2022 or later; install libgloo-dev")
else()
  message(STATUS "Building without Gloo, so only MPI can join processes")
  target_sources(lockstep_host_ranks PRIVATE world/without_gloo.cc)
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
