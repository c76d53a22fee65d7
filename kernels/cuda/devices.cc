#include "kernels/cuda/devices.h"

#include <cublasLt.h>

#include <cstdlib>

#include "core/fail.h"
#include "kernels/cuda/check.h"

namespace lockstep::cuda {
namespace {

constexpr int kOldestCapability = 80;

std::string dotted(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

/// The newest CUDA that the driver runs, or 0 if there is no driver.
int driver_version() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

int count_devices() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess && count > 0) return count;
  if (status == cudaSuccess || status == cudaErrorNoDevice) {
    if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES")) {
      reject("no GPU is visible with CUDA_VISIBLE_DEVICES=\"{}\"; correct or unset it", visible);
    }
    reject("the NVIDIA driver finds no GPU; see what nvidia-smi says");
  }
  if (driver_version() == 0) {
    reject("there is no NVIDIA driver (libcuda.so.1); install one for CUDA {} or later",
           dotted(CUDART_VERSION));
  }
  if (status == cudaErrorInsufficientDriver) {
    reject("the NVIDIA driver is for CUDA {}, but this build needs {}; update the driver",
           dotted(driver_version()), dotted(CUDART_VERSION));
  }
  reject("the NVIDIA driver does not start: {}; see what nvidia-smi says",
         cudaGetErrorString(status));
}

/// As nvidia-smi shows it.
std::string format_uuid(const cudaUUID_t& uuid) {
  std::string text = "GPU";
  for (int i = 0; i < 16; ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    text += fmt::format("{:02x}", static_cast<unsigned char>(uuid.bytes[i]));
  }
  return text;
}

GpuInfo describe(int device) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "cudaGetDeviceProperties");
  GpuInfo info{.name = properties.name,
               .uuid = format_uuid(properties.uuid),
               .memory_bytes = properties.totalGlobalMem,
               .compute_capability = properties.major * 10 + properties.minor,
               .multiprocessors = properties.multiProcessorCount};
  if (info.compute_capability < kOldestCapability) {
    info.obstacle =
        fmt::format("GPU {} ({}) is sm_{}, but the kernels need sm_{} (Ampere) or later", device,
                    info.name, info.compute_capability, kOldestCapability);
  }
  return info;
}

}  // namespace

std::string library_versions() {
  const int driver = driver_version();
  const size_t blas = cublasLtGetVersion();
  return fmt::format("{}, runtime {}, cuBLASLt {}.{}.{}",
                     driver == 0 ? "no driver" : "driver for CUDA " + dotted(driver),
                     dotted(CUDART_VERSION), blas / 10000, blas / 100 % 100, blas % 100);
}

std::vector<GpuInfo> list_devices() {
  std::vector<GpuInfo> devices(count_devices());
  for (int device = 0; GpuInfo& info : devices) info = describe(device++);
  return devices;
}

GpuInfo require_device(int device) {
  if (const int count = count_devices(); device < 0 || device >= count) {
    reject("there is no GPU {}; this process sees {}", device, count);
  }
  GpuInfo info = describe(device);
  if (!info.obstacle.empty()) reject("{}; use the CPU or another GPU", info.obstacle);
  return info;
}

}  // namespace lockstep::cuda
