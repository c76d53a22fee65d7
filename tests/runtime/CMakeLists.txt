lockstep_test(scheduling
  SOURCES mask_pool_test.cc scheduler_test.cc speculation_test.cc stop_strings_test.cc
  LINK lockstep_scheduling rapidcheck)
lockstep_test(engine
  SOURCES engine_test.cc hosting_test.cc runner_test.cc tiny_model.cc
  LINK lockstep prometheus-cpp-core)
set_property(SOURCE engine_test.cc APPEND PROPERTY COMPILE_OPTIONS
  -isystem${LOCKSTEP_XGRAMMAR_DIR}/3rdparty/dlpack/include)
lockstep_test(engine_core SOURCES engine_core_test.cc LINK lockstep_runtime)
lockstep_test(ranking SOURCES ranking_test.cc LINK lockstep_trials)
lockstep_test(hang SOURCES hang_test.cc tiny_model.cc LINK lockstep)
if(TARGET lockstep_cuda_emulated)
  add_dependencies(engine_test lockstep_cuda_emulated)
  add_dependencies(hang_test lockstep_cuda_emulated)
endif()
# A program of its own, since it replaces the allocator. So does a sanitizer.
if(NOT CMAKE_BUILD_TYPE STREQUAL "Sanitize")
  lockstep_test(allocation SOURCES allocation_test.cc tiny_model.cc LINK lockstep_runtime)
  target_link_options(allocation_test PRIVATE LINKER:--wrap=aligned_alloc,--wrap=mmap)
endif()
add_executable(draft_driver draft_driver.cc)
target_link_libraries(draft_driver PRIVATE lockstep_runtime)
set_target_properties(draft_driver PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
target_compile_options(draft_driver PRIVATE -O0)
add_subdirectory(chat)
add_subdirectory(grammar)
