cmake_minimum_required(VERSION 3.24)
project(Lockstep VERSION 0.1.0 LANGUAGES C CXX
  DESCRIPTION "Decodes language models across any number of ranks")

option(LOCKSTEP_MPI "Run ranks as MPI processes under a launcher" ON)
set(LOCKSTEP_GLOO AUTO CACHE STRING "Run ranks as processes without MPI: AUTO, ON or OFF")
option(LOCKSTEP_PROGRAM "Build the lockstep program too" ${PROJECT_IS_TOP_LEVEL})
option(LOCKSTEP_INSTALL "Add the install rules" ${PROJECT_IS_TOP_LEVEL})
option(LOCKSTEP_TESTS "Build the tests" OFF)
option(LOCKSTEP_WERROR "Treat compiler warnings as errors" OFF)

include(cmake/Targets.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Cuda.cmake)
include(cmake/Notices.cmake)

# Each folder uses only those before it.
add_subdirectory(core)
add_subdirectory(kernels)
add_subdirectory(monitoring)
add_subdirectory(kvcache)
add_subdirectory(parallel)
add_subdirectory(runtime)
if(LOCKSTEP_PROGRAM OR LOCKSTEP_TESTS)
  add_subdirectory(launch)
endif()

# What a user runs, without the tests. A project that holds this one asks only for the library.
set(product lockstep)
if(PROJECT_IS_TOP_LEVEL)
  set(product product)
  add_custom_target(product)
  add_dependencies(product lockstep)
  if(TARGET lockstep_program)
    add_dependencies(product lockstep_program)
  endif()
endif()
if(TARGET lockstep_cuda)
  add_dependencies(${product} lockstep_cuda)
endif()

if(LOCKSTEP_INSTALL)
  include(cmake/Install.cmake)
endif()

if(LOCKSTEP_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
