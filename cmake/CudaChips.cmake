# lockstep_choose_chips(VARIABLE): the chips that LOCKSTEP_CUDA_CHIPS comes to. Code for one runs on
# the rest of its family, as sm_80's does on sm_89.
#
# Each chip adds to the time of a build. So `auto` takes a Blackwell only if this machine has one,
# or has no GPU and so builds for others. A build with the tests does not count as one for others.
function(lockstep_choose_chips variable)
  if(NOT LOCKSTEP_CUDA_CHIPS MATCHES "^(auto|all)$")
    set(${variable} ${LOCKSTEP_CUDA_CHIPS} PARENT_SCOPE)
    return()
  endif()
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE present RESULT_VARIABLE status ERROR_QUIET TIMEOUT 30)
  set(every OFF)
  if(LOCKSTEP_CUDA_CHIPS STREQUAL "all" OR NOT (status EQUAL 0 OR LOCKSTEP_TESTS))
    set(every ON)
  endif()
  set(chips 80 90)
  foreach(family IN ITEMS 10 12)
    if(known MATCHES "sm_${family}0" AND (every OR present MATCHES "(^|\n)${family}\\."))
      list(APPEND chips ${family}0)
    endif()
  endforeach()
  set(${variable} ${chips} PARENT_SCOPE)
endfunction()
