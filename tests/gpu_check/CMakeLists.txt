if(NOT TARGET emulated_ptx_probes)
  return()
endif()

# The same program for a GPU and for the emulator. tests/gpu-check compares what the two print.
add_executable(ptx_probes print_probes.cc
  ../cuda_emulator/self_test/ptx_probes.cu ${PROJECT_SOURCE_DIR}/kernels/cuda/check.cc)
lockstep_cuda_settings(ptx_probes)
target_link_libraries(ptx_probes PRIVATE lockstep_core)

add_executable(ptx_probes_emulated print_probes.cc)
target_link_libraries(ptx_probes_emulated PRIVATE
  emulated_ptx_probes lockstep_cuda_emulator lockstep_core)

# These load whichever module LOCKSTEP_CUDA_MODULE names.
set(programs list_gpus nccl_processes real_sizes)
foreach(program IN LISTS programs)
  add_executable(${program} ${program}.cc)
  target_link_libraries(${program} PRIVATE lockstep_check lockstep_cuda_loader lockstep_host_ranks)
  target_compile_options(${program} PRIVATE -O0)
endforeach()
target_sources(nccl_processes PRIVATE ${PROJECT_SOURCE_DIR}/runtime/inspect/collective_checks.cc)

set_target_properties(ptx_probes ptx_probes_emulated ${programs} PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
