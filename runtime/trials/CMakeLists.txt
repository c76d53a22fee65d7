lockstep_part(trial_problems SOURCES problem.cc LINK lockstep_core)
lockstep_part(trials
  SOURCES check.cc child.cc ranking.cc supervisor.cc survey.cc verdict_cache.cc
  LINK lockstep_cuda_loader lockstep_parallel lockstep_trial_problems PkgConfig::xxhash)

if(NOT TARGET lockstep_cuda)
  return()
endif()

lockstep_part(exercises SOURCES program/exercises.cc program/made_up.cc LINK lockstep_check)

# It lies beside the CUDA module, wherever that is installed.
add_executable(lockstep_trials_program program/main.cc program/trial.cc)
target_link_libraries(lockstep_trials_program PRIVATE
  lockstep_cuda_loader lockstep_exercises lockstep_trial_problems)
set_target_properties(lockstep_trials_program PROPERTIES
  OUTPUT_NAME lockstep-trials RUNTIME_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}
  INSTALL_RPATH_USE_LINK_PATH ON)
add_dependencies(lockstep_cuda lockstep_trials_program)
