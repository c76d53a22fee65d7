lockstep_test(scheduling
  SOURCES scheduler_test.cc stop_strings_test.cc
  LINK lockstep_scheduling rapidcheck)
lockstep_test(engine
  SOURCES engine_test.cc hosting_test.cc runner_test.cc tiny_model.cc
  LINK lockstep prometheus-cpp-core)
if(TARGET lockstep_cuda_emulated)
  add_dependencies(engine_test lockstep_cuda_emulated)
endif()
add_subdirectory(chat)
add_subdirectory(grammar)
