add_library(emulated_ptx_probes OBJECT ptx_probes.cu ${PROJECT_SOURCE_DIR}/kernels/cuda/check.cc)
emulate_cuda(emulated_ptx_probes)
set(emulated emulated_ptx_probes lockstep_cuda_emulator lockstep_core)

lockstep_test(cuda_emulator
  SOURCES host_test.cc misuse_test.cc nccl_test.cc runtime_test.cc simt_test.cu
          ${PROJECT_SOURCE_DIR}/kernels/cuda/device_scope.cc
  LINK ${emulated} lockstep_check lockstep_cuda_loader lockstep_host_ranks)
emulate_cuda(cuda_emulator_test)
add_dependencies(cuda_emulator_test lockstep_cuda_emulated)
target_compile_definitions(cuda_emulator_test PRIVATE
  LOCKSTEP_EMULATED_MODULE="$<TARGET_FILE:lockstep_cuda_emulated>")

# CuTe's headers come in NVIDIA's Python package, which is in tests/requirements.txt.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.metadata as m
print(m.distribution('nvidia-cutlass').locate_file('cutlass_library/source/include'), end='')"
  OUTPUT_VARIABLE cutlass_include ERROR_QUIET)
if(EXISTS "${cutlass_include}/cute")
  lockstep_test(cute_layouts SOURCES cute_test.cc LINK ${emulated})
  list(TRANSFORM LOCKSTEP_CUDA_INCLUDE_DIRS APPEND /cccl OUTPUT_VARIABLE cccl_includes)
  target_include_directories(cute_layouts_test SYSTEM PRIVATE ${cutlass_include} ${cccl_includes})
else()
  add_skipped_test(cute_layouts "Python_EXECUTABLE names no Python with nvidia-cutlass")
endif()
