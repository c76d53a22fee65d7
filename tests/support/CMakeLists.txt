add_library(file_faults MODULE file_faults.cc)
# It stands between a sanitizer and the C library, so it must not call back into one.
target_compile_options(file_faults PRIVATE -fno-sanitize=all -U_FORTIFY_SOURCE)
set_target_properties(file_faults PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
