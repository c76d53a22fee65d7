add_executable(grammar_driver driver.cc)
target_link_libraries(grammar_driver PRIVATE lockstep_grammar)
set_target_properties(grammar_driver PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
target_compile_options(grammar_driver PRIVATE -O1)
