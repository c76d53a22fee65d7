#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/states/operations.h"

namespace lockstep::cuda {
namespace {

class CudaStateKernels final : public StateKernels {
 public:
  explicit CudaStateKernels(CudaBackend& backend) : backend_(backend) {}

  void convolve(const ConvolveArgs& args) override { cuda::convolve(args, backend_.queue()); }
  void scan(const ScanArgs& args) override { cuda::scan(args, backend_.queue()); }
  void gate_heads(const GateHeadsArgs& args) override { cuda::gate_heads(args, backend_.queue()); }
  void norm_heads(const NormHeadsArgs& args) override { cuda::norm_heads(args, backend_.queue()); }

 private:
  CudaBackend& backend_;
};

}  // namespace

std::unique_ptr<StateKernels> make_state_kernels(CudaBackend& backend) {
  return std::make_unique<CudaStateKernels>(backend);
}

}  // namespace lockstep::cuda
