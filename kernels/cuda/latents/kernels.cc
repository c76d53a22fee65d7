#include "kernels/cuda/cuda_backend.h"
#include "kernels/latent_kernels.h"

namespace lockstep::cuda {

std::unique_ptr<LatentKernels> make_latent_kernels(CudaBackend& /*backend*/) {
  return std::make_unique<LatentKernels>();
}

}  // namespace lockstep::cuda
