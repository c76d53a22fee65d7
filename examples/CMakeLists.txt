# Build against an installed Lockstep:
#   cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build-examples
cmake_minimum_required(VERSION 3.16)
project(LockstepExamples LANGUAGES C CXX)

find_package(Lockstep REQUIRED)

add_executable(hello hello.c)
target_link_libraries(hello PRIVATE Lockstep::lockstep)

add_executable(block_tables block_tables.cc)
target_link_libraries(block_tables PRIVATE Lockstep::lockstep)

if(Lockstep_MPI_FOUND)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI COMPONENTS CXX)
endif()
if(MPI_FOUND)
  add_executable(scheduler scheduler.cc)
  target_link_libraries(scheduler PRIVATE Lockstep::lockstep MPI::MPI_CXX)
endif()
