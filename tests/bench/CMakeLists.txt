# Built on request: ninja -C build cpu_kernels_bench
find_package(benchmark QUIET)
if(benchmark_FOUND)
  add_executable(cpu_kernels_bench EXCLUDE_FROM_ALL cpu_kernels_bench.cc)
  target_link_libraries(cpu_kernels_bench PRIVATE lockstep_cpu benchmark::benchmark_main)
  add_executable(sampling_bench EXCLUDE_FROM_ALL sampling_bench.cc)
  target_link_libraries(sampling_bench PRIVATE lockstep_cpu benchmark::benchmark)
endif()

# tests/gpu-check runs this.
if(TARGET lockstep_cuda)
  add_executable(cuda_kernels_bench cuda_kernels.cc)
  target_link_libraries(cuda_kernels_bench PRIVATE lockstep_cuda_loader lockstep_exercises)
endif()

add_executable(scheduler_bench EXCLUDE_FROM_ALL scheduler_bench.cc)
target_link_libraries(scheduler_bench PRIVATE lockstep_scheduling)
foreach(name IN ITEMS overhead_bench ranks_bench)
  add_executable(${name} EXCLUDE_FROM_ALL ${name}.cc)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(${name} PRIVATE lockstep fmt::fmt)
endforeach()
