add_executable(print_vllm_flags print_vllm_flags.cc)
target_link_libraries(print_vllm_flags PRIVATE lockstep_cli)
target_compile_options(print_vllm_flags PRIVATE -O0)
set_target_properties(print_vllm_flags PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
