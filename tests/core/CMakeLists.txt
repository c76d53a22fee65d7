lockstep_test(fields SOURCES fields_test.cc LINK lockstep_core)
add_subdirectory(checkpoint)
add_subdirectory(text)
