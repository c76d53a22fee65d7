#include "kernels/cuda/cuda_backend.h"
#include "kernels/state_kernels.h"

namespace lockstep::cuda {

std::unique_ptr<StateKernels> make_state_kernels(CudaBackend& /*backend*/) {
  return std::make_unique<StateKernels>();
}

}  // namespace lockstep::cuda
