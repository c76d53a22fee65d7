# Build against an installed Lockstep:
#   cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build-examples
cmake_minimum_required(VERSION 3.16)
project(LockstepExamples LANGUAGES C CXX)

find_package(Lockstep REQUIRED)

add_executable(block_tables block_tables.cc)
target_link_libraries(block_tables PRIVATE Lockstep::lockstep)
