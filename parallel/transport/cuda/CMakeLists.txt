if(NOT TARGET lockstep_cuda)
  return()
endif()

set(include_dirs ${CUDAToolkit_INCLUDE_DIRS})
if(LOCKSTEP_NCCL_INCLUDE_DIR AND LOCKSTEP_NCCL_LIBRARY)
  list(APPEND include_dirs ${LOCKSTEP_NCCL_INCLUDE_DIR})
  target_sources(lockstep_cuda PRIVATE nccl_communicator.cc side_stream.cc window.cc)
  target_include_directories(lockstep_cuda SYSTEM PRIVATE ${LOCKSTEP_NCCL_INCLUDE_DIR})
  target_link_libraries(lockstep_cuda PRIVATE ${LOCKSTEP_NCCL_LIBRARY})
else()
  message(STATUS "NCCL was not found, so a job can use only one GPU")
  target_sources(lockstep_cuda PRIVATE without_nccl.cc)
endif()
target_sources(lockstep_cuda PRIVATE module.cc)
target_link_options(lockstep_cuda PRIVATE
  LINKER:--no-undefined,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

# For the emulator, which builds the same sources.
get_target_property(sources lockstep_cuda SOURCES)
set(LOCKSTEP_CUDA_SOURCES ${sources} CACHE INTERNAL "")
set(LOCKSTEP_CUDA_INCLUDE_DIRS ${include_dirs} CACHE INTERNAL "")
