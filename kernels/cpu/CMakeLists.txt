# A release uses only Highway's headers, and so does not need it at run time.
pkg_check_modules(highway REQUIRED libhwy>=1.0.3)
find_path(LOCKSTEP_HIGHWAY_INCLUDE hwy/highway.h HINTS ${highway_INCLUDEDIR} REQUIRED)

lockstep_part(host SOURCES host.cc)

lockstep_part(cpu
  SOURCES attention_plan.cc cpu_backend.cc instruction_sets.cc key_choice.cc memory.cc
    operator_device.cc thread_pool.cc
  LINK lockstep_core lockstep_host lockstep_quantized)
target_include_directories(lockstep_cpu SYSTEM PRIVATE ${LOCKSTEP_HIGHWAY_INCLUDE})
# Other builds have its assertions, which call its library.
target_link_libraries(lockstep_cpu PRIVATE
  "$<$<NOT:$<CONFIG:Release,RelWithDebInfo,MinSizeRel>>:${highway_LINK_LIBRARIES}>")

# Builds simd/ into the namespace lockstep::cpu::NAME. Highway turns the instructions on for that
# namespace alone; a -m flag would let them into inline functions that every file shares.
function(lockstep_cpu_kernels name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS simd/*.cc)
  add_library(lockstep_cpu_${name} OBJECT ${sources})
  target_link_libraries(lockstep_cpu_${name} PRIVATE lockstep_core)
  target_include_directories(lockstep_cpu_${name} SYSTEM PRIVATE ${LOCKSTEP_HIGHWAY_INCLUDE})
  target_compile_definitions(lockstep_cpu_${name} PRIVATE
    LOCKSTEP_ISA=${name} HWY_COMPILE_ONLY_STATIC ${ARGN})
  target_sources(lockstep_cpu PRIVATE $<TARGET_OBJECTS:lockstep_cpu_${name}>)
endfunction()

option(LOCKSTEP_PORTABLE_KERNELS "Build only the portable CPU kernels, which are slow" OFF)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT LOCKSTEP_PORTABLE_KERNELS)
  target_sources(lockstep_cpu PRIVATE instruction_sets_x86.cc)
  lockstep_cpu_kernels(avx512 HWY_BASELINE_TARGETS=HWY_AVX3)
  lockstep_cpu_kernels(avx2 HWY_BASELINE_TARGETS=HWY_AVX2)
else()
  target_sources(lockstep_cpu PRIVATE instruction_sets_other.cc)
endif()
lockstep_cpu_kernels(portable)
