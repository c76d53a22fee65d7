function(add_skipped_test name reason)
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E echo "skipped: ${reason}")
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION skipped)
endfunction()

if(NOT TARGET lockstep_cuda OR NOT LOCKSTEP_NCCL_INCLUDE_DIR OR NOT LOCKSTEP_NCCL_LIBRARY)
  add_skipped_test(cuda_emulator "the emulator needs the CUDA toolkit and NCCL")
  return()
endif()

set(Boost_USE_STATIC_LIBS ON)
find_package(Boost REQUIRED CONFIG COMPONENTS context)

lockstep_part(cuda_emulator
  SOURCES
    settings.cc trace.cc
    device/device.cc device/memory.cc device/planted.cc device/queue.cc device/stream.cc
    libraries/cudnn.cc libraries/cudnn_interpreter.cc libraries/fp8_rules.cc
    libraries/cublaslt.cc libraries/gemm.cc libraries/link.cc libraries/nccl.cc
    libraries/runtime_devices.cc libraries/runtime_memory.cc libraries/runtime_streams.cc
    simt/access.cc simt/instructions.cc simt/multiprocessor.cc simt/race_detector.cc
    simt/signals.cc simt/traffic.cc
  LINK Boost::context fmt::fmt Threads::Threads ${CMAKE_DL_LIBS})
target_include_directories(lockstep_cuda_emulator SYSTEM PUBLIC ${LOCKSTEP_CUDA_INCLUDE_DIRS})
target_compile_options(lockstep_cuda_emulator PUBLIC -fno-strict-aliasing)
set_source_files_properties(libraries/gemm.cc simt/instructions.cc PROPERTIES COMPILE_OPTIONS -O3)

# emulate_cuda(TARGET): builds the target's .cu files as C++, against the emulator. The sanitizers
# only put in the calls that simt/access.cc answers; their libraries are not linked.
function(emulate_cuda target)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cu$")
  set(checks -fsanitize=kernel-address,alignment -fno-sanitize-recover=alignment
    --param=asan-instrumentation-with-call-threshold=0 --param=asan-stack=0 --param=asan-globals=0)
  set_source_files_properties(${sources} TARGET_DIRECTORY ${target} PROPERTIES
    LANGUAGE CXX COMPILE_OPTIONS "${checks};-Wno-unknown-pragmas")
  target_include_directories(${target} BEFORE PRIVATE ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/twins)
  target_link_libraries(${target} PRIVATE lockstep_cuda_emulator lockstep_core lockstep_quantized)
endfunction()

add_library(lockstep_cuda_emulated MODULE ${LOCKSTEP_CUDA_SOURCES})
emulate_cuda(lockstep_cuda_emulated)
add_dependencies(lockstep_cuda_emulated lockstep_trials_program)
# The stand-ins stay private, since the process may hold the real libraries too.
target_link_options(lockstep_cuda_emulated PRIVATE LINKER:--no-undefined,--exclude-libs,ALL)

add_subdirectory(self_test)
