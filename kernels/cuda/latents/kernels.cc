#include "core/fail.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/latents/operations.h"

namespace lockstep::cuda {
namespace {

class CudaLatentKernels final : public LatentKernels {
 public:
  explicit CudaLatentKernels(CudaBackend& backend) : backend_(backend) {}

  void prepare_heads(const PrepareHeadsArgs& args) override {
    cuda::prepare_heads(args, backend_.queue());
  }
  void multiply_heads(const MultiplyHeadsArgs& args) override {
    cuda::multiply_heads(args, backend_.queue());
  }
  void choose_keys(const ChooseKeysArgs& args) override {
    if (args.score_room < args.batch.max_key_len) {
      fail("the indexer has room for {} scores, not {}", args.score_room, args.batch.max_key_len);
    }
    cuda::choose_keys(args, backend_.queue());
  }

 private:
  CudaBackend& backend_;
};

}  // namespace

std::unique_ptr<LatentKernels> make_latent_kernels(CudaBackend& backend) {
  return std::make_unique<CudaLatentKernels>(backend);
}

}  // namespace lockstep::cuda
