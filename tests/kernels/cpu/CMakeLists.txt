lockstep_test(cpu
  SOURCES coded_weights_test.cc draw_test.cc instruction_sets_test.cc internals_test.cc
  LINK lockstep_cpu)
