# The Python package. `pip install .` builds it; with the tests it is also laid out in build/python.
if(NOT SKBUILD AND NOT LOCKSTEP_TESTS)
  return()
endif()

find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module)
if(Python_FOUND)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_package(nanobind CONFIG QUIET)
endif()
if(NOT nanobind_FOUND)
  set(missing "The Python package needs Python's headers, and nanobind in Python_EXECUTABLE")
  if(SKBUILD)
    message(FATAL_ERROR "${missing}; install python3-dev")
  endif()
  message(STATUS "${missing}, so it is left out")
  return()
endif()

set(package ${PROJECT_BINARY_DIR}/python/lockstep)
nanobind_add_module(lockstep_python NB_STATIC NB_SUPPRESS_WARNINGS NB_DOMAIN lockstep
  arguments.cc controls.cc engine.cc job.cc module.cc operators.cc requests.cc stream.cc)
target_link_libraries(lockstep_python PRIVATE lockstep_final_outputs lockstep_chat lockstep_operators)
if(LOCKSTEP_MPI)
  # Its ranks need no MPI, so it does not load the one that the rest of the build uses.
  target_sources(lockstep_python PRIVATE ${PROJECT_SOURCE_DIR}/parallel/world/without_mpi.cc)
  target_link_options(lockstep_python PRIVATE LINKER:--as-needed)
endif()
# Another copy of Lockstep in the process must not take over this one's symbols.
target_link_options(lockstep_python PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(lockstep_python PROPERTIES
  OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package})

if(SKBUILD)
  install(TARGETS lockstep_python LIBRARY DESTINATION lockstep COMPONENT python)
  lockstep_install_notices(lockstep/third-party COMPONENT python)
  if(TARGET lockstep_cuda)
    add_dependencies(lockstep_python lockstep_cuda)
    install(TARGETS lockstep_cuda lockstep_trials_program DESTINATION lockstep COMPONENT python)
  endif()
else()
  file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/lockstep lockstep/*.*)
  foreach(source ${sources})
    configure_file(lockstep/${source} ${package}/${source} COPYONLY)
  endforeach()
endif()
