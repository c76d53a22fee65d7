find_package(CLI11 2.1 REQUIRED)
pkg_check_modules(yaml REQUIRED IMPORTED_TARGET yaml-cpp>=0.7)

lockstep_part(cli
  SOURCES
    answer.cc arguments.cc batch.cc bench.cc bench_timing.cc bench_url.cc chat.cc config_file.cc
    console.cc doctor.cc exit_timer.cc flags.cc generate.cc node_ranks.cc nodes.cc plan.cc
    quantity.cc serve.cc session.cc shared_flags.cc vllm_flags.cc
  LINK lockstep lockstep_batch lockstep_core lockstep_front lockstep_load lockstep_server CLI11::CLI11
       PkgConfig::yaml)
# Flags are parsed once, and CLI11 compiles in half the time without the optimiser.
set_source_files_properties(arguments.cc config_file.cc flags.cc shared_flags.cc
  PROPERTIES COMPILE_OPTIONS -O0)

add_executable(lockstep_program main.cc)
target_link_libraries(lockstep_program PRIVATE lockstep_cli)
set_target_properties(lockstep_program PROPERTIES OUTPUT_NAME lockstep)
