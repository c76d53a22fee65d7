#include "kernels/cuda/cuda_backend.h"
#include "kernels/expert_kernels.h"

namespace lockstep::cuda {

std::unique_ptr<ExpertKernels> make_expert_kernels(CudaBackend& /*backend*/) {
  return std::make_unique<ExpertKernels>();
}

}  // namespace lockstep::cuda
