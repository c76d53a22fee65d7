#include <lockstep/export.h>

#include <string_view>

#include "kernels/cuda/check.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/device_scope.h"
#include "kernels/cuda/devices.h"
#include "kernels/cuda/operator_device.h"
#include "parallel/transport/cuda/nccl_communicator.h"
#include "parallel/transport/device_module.h"

namespace lockstep::cuda {
namespace {

class CudaModule final : public DeviceModule {
 public:
  std::string versions() const override {
    return library_versions() + ", " + cudnn_version() + ", " + nccl_version();
  }
  std::vector<GpuInfo> devices() const override { return list_devices(); }
  BackendTraits traits(const GpuOptions& options) const override { return choose_traits(options); }

  std::unique_ptr<GpuBackend> make_backend(const GpuOptions& options) const override {
    return std::make_unique<CudaBackend>(options);
  }

  std::unique_ptr<OperatorDevice> make_operator_device(int device) const override {
    return cuda::make_operator_device(device);
  }

  void copy_to_host(int device, const void* from, void* to, size_t bytes) const override {
    const DeviceScope scope(device);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, nullptr), "cudaMemcpyAsync");
    check(cudaStreamSynchronize(nullptr), "reading a tensor from its GPU");
  }

  std::unique_ptr<DeviceCommunicator> make_communicator(Backend& backend,
                                                        Communicator& host) const override {
    return make_nccl_communicator(dynamic_cast<CudaBackend&>(backend), host);
  }
};

}  // namespace
}  // namespace lockstep::cuda

extern "C" LOCKSTEP_API const lockstep::KernelModule* lockstep_cuda_module(const char* version) {
  static const lockstep::cuda::CudaModule module;
  return std::string_view(version) == lockstep::kCudaInterfaceVersion ? &module : nullptr;
}
