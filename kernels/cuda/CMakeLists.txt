lockstep_part(cuda_loader SOURCES loader.cc LINK lockstep_core ${CMAKE_DL_LIBS})

if(NOT LOCKSTEP_HAS_CUDA)
  return()
endif()

# parallel/transport/cuda adds the communicator and the entry point.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc *.cu)
list(FILTER sources EXCLUDE REGEX "/loader\\.cc$")
add_library(lockstep_cuda MODULE ${sources})
lockstep_cuda_settings(lockstep_cuda)
target_link_libraries(lockstep_cuda PRIVATE lockstep_core lockstep_quantized CUDA::cublasLt)
# Their kernels call the format's constexpr functions.
set_source_files_properties(exact_sums.cu experts/plain.cu experts/products.cu plain_product.cu
  quantized/operands.cu quantized/operations.cu PROPERTIES COMPILE_OPTIONS --expt-relaxed-constexpr)
set_target_properties(lockstep_cuda PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
