add_subdirectory(quantized)
add_subdirectory(cpu)
add_subdirectory(cuda)

# <lockstep/attention.h>
lockstep_part(operators FOLDERS operators LINK lockstep_cpu lockstep_cuda_loader)

# The float64 reference, and checks against it, for the tests and for `lockstep doctor`.
lockstep_part(check FOLDERS check LINK lockstep_core)
target_compile_options(lockstep_check PRIVATE -O1)
