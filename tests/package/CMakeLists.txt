# Never built. It puts the examples in compile_commands.json, where clang-tidy finds them.
set(examples ${PROJECT_SOURCE_DIR}/examples)
add_library(examples OBJECT EXCLUDE_FROM_ALL ${examples}/block_tables.cc)
target_link_libraries(examples PRIVATE lockstep)
