#include "kernels/cuda/device_scope.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

namespace lockstep::cuda {
namespace {

/// The module is not linked with the driver, so that it loads without one, and can say so.
template <typename Function>
Function* find_in_driver(const char* name) {
  void* address = nullptr;
#if CUDART_VERSION >= 13000
  cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint(name, &address, cudaEnableDefault);
#endif
  return reinterpret_cast<Function*>(address);
}

/// The runtime cannot tell a thread on device 0 from one that has no context.
struct Driver {
  decltype(&cuCtxGetCurrent) get = find_in_driver<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  decltype(&cuCtxSetCurrent) set = find_in_driver<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

}  // namespace

DeviceScope::DeviceScope(int device) noexcept {
  restores_ = driver().get && driver().set && driver().get(&outer_) == CUDA_SUCCESS;
  cudaSetDevice(device);
}

DeviceScope::~DeviceScope() {
  if (restores_) driver().set(outer_);
}

}  // namespace lockstep::cuda
