// The CUDA runtime: devices, errors and kernels. As with every stand-in, a function that is not
// here does not link.

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>

#include "tests/cuda_emulator/device/planted.h"
#include "tests/cuda_emulator/device/queue.h"
#include "tests/cuda_emulator/libraries/entry.h"
#include "tests/cuda_emulator/simt/multiprocessor.h"

namespace lockstep::emulator {
namespace {

struct ErrorText {
  cudaError_t status;
  const char* name;
  const char* text;
};

#define LOCKSTEP_ERROR(status, text) \
  ErrorText { status, #status, text }
constexpr std::array kErrors = {
    LOCKSTEP_ERROR(cudaSuccess, "no error"),
    LOCKSTEP_ERROR(cudaErrorInvalidValue, "invalid argument"),
    LOCKSTEP_ERROR(cudaErrorMemoryAllocation, "out of memory"),
    LOCKSTEP_ERROR(cudaErrorInvalidConfiguration, "invalid launch configuration"),
    LOCKSTEP_ERROR(cudaErrorInvalidPitchValue, "invalid pitch"),
    LOCKSTEP_ERROR(cudaErrorInvalidDeviceFunction, "invalid device function"),
    LOCKSTEP_ERROR(cudaErrorDevicesUnavailable, "the device is busy or unavailable"),
    LOCKSTEP_ERROR(cudaErrorNoKernelImageForDevice, "there is no code for the device"),
    LOCKSTEP_ERROR(cudaErrorNoDevice, "no CUDA-capable device is detected"),
    LOCKSTEP_ERROR(cudaErrorInvalidDevice, "invalid device ordinal"),
    LOCKSTEP_ERROR(cudaErrorInvalidResourceHandle, "invalid resource handle"),
    LOCKSTEP_ERROR(cudaErrorIllegalState, "the call does not suit the present state"),
    LOCKSTEP_ERROR(cudaErrorNotReady, "not ready"),
    LOCKSTEP_ERROR(cudaErrorIllegalAddress, "illegal memory access"),
    LOCKSTEP_ERROR(cudaErrorIllegalInstruction, "illegal instruction"),
    LOCKSTEP_ERROR(cudaErrorMisalignedAddress, "misaligned address"),
    LOCKSTEP_ERROR(cudaErrorLaunchFailure, "launch failure"),
    LOCKSTEP_ERROR(cudaErrorNotSupported, "not supported"),
    LOCKSTEP_ERROR(cudaErrorStreamCaptureUnsupported, "not allowed under capture"),
    LOCKSTEP_ERROR(cudaErrorStreamCaptureInvalidated, "an earlier error spoiled the capture"),
    LOCKSTEP_ERROR(cudaErrorStreamCaptureWrongThread, "the capture belongs to another thread"),
    LOCKSTEP_ERROR(cudaErrorCapturedEvent, "the event was last recorded under capture"),
    LOCKSTEP_ERROR(cudaErrorUnknown, "unknown error"),
};

const ErrorText& text_of(cudaError_t status) {
  const auto* found = std::ranges::find(kErrors, status, &ErrorText::status);
  return found != kErrors.end() ? *found : kErrors.back();
}

struct KernelTable {
  std::mutex mutex;
  std::map<const void*, Kernel> kernels;
};

KernelTable& kernel_table() {
  static KernelTable table;
  return table;
}

Kernel find_kernel(const void* entry) {
  const std::lock_guard lock(kernel_table().mutex);
  const auto found = kernel_table().kernels.find(entry);
  require(found != kernel_table().kernels.end(), cudaErrorInvalidDeviceFunction,
          "{} is not a kernel", entry);
  return found->second;
}

int attribute_value(const Device& device, cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrMultiProcessorCount:
      return multiprocessor_count();
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return static_cast<int>(device.max_shared_bytes());
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return static_cast<int>(device.max_shared_bytes()) + 1024;
    case cudaDevAttrComputeCapabilityMajor:
      return device.capability() / 10;
    case cudaDevAttrComputeCapabilityMinor:
      return device.capability() % 10;
    default:
      refuse(cudaErrorInvalidValue, "attribute {} is not emulated", static_cast<int>(attribute));
  }
}

void check_shape(dim3 grid, dim3 block) {
  const uint64_t threads = uint64_t{block.x} * block.y * block.z;
  require(threads > 0 && threads <= kMaxBlockThreads && block.z <= 64,
          cudaErrorInvalidConfiguration, "a block cannot be {} x {} x {}", block.x, block.y,
          block.z);
  require(std::min({grid.x, grid.y, grid.z}) > 0 && grid.x <= INT32_MAX &&
              std::max(grid.y, grid.z) <= UINT16_MAX,
          cudaErrorInvalidConfiguration, "a grid cannot be {} x {} x {}", grid.x, grid.y, grid.z);
}

CUresult get_context(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(Device::context());
  return CUDA_SUCCESS;
}

CUresult set_context(CUcontext context) {
  Device::set_context(reinterpret_cast<Device*>(context));
  return CUDA_SUCCESS;
}

void* driver_function(std::string_view name) {
  if (name == "cuCtxGetCurrent") return reinterpret_cast<void*>(&get_context);
  require(name == "cuCtxSetCurrent", cudaErrorNotSupported, "{} is not emulated", name);
  return reinterpret_cast<void*>(&set_context);
}

}  // namespace

void register_kernel(const Kernel& kernel) {
  const std::lock_guard lock(kernel_table().mutex);
  kernel_table().kernels[kernel.entry] = kernel;
}

}  // namespace lockstep::emulator

using namespace lockstep::emulator;

const char* cudaGetErrorName(cudaError_t error) { return text_of(error).name; }

const char* cudaGetErrorString(cudaError_t error) { return text_of(error).text; }

cudaError_t cudaGetLastError() { return std::exchange(last_runtime_error, cudaSuccess); }

cudaError_t cudaRuntimeGetVersion(int* version) {
  return bare_call([&] { *version = CUDART_VERSION; });
}

cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

#if CUDART_VERSION >= 13000
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** address, unsigned /*version*/,
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*found*/) {
  return bare_call([&] { *address = driver_function(name); });
}
#else
cudaError_t cudaGetDriverEntryPoint(const char* name, void** address, unsigned long long /*flags*/,
                                    cudaDriverEntryPointQueryResult* /*found*/) {
  return bare_call([&] { *address = driver_function(name); });
}
#endif

cudaError_t cudaGetDeviceCount(int* count) {
  return bare_call([&] {
    require(!visible_devices().empty(), cudaErrorNoDevice, "");
    *count = static_cast<int>(visible_devices().size());
  });
}

cudaError_t cudaGetDevice(int* device) {
  return bare_call([&] { *device = Device::current().ordinal(); });
}

cudaError_t cudaSetDevice(int device) {
  return bare_call([&] { Device::at(device).make_current(); });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return bare_call([&] {
    const int index = Device::at(device).physical_index();
    // A field that is not emulated reads as -1.
    std::memset(properties, kPoison, sizeof *properties);
    std::strcpy(properties->name, "Emulated GPU");
    std::memset(properties->uuid.bytes, 0xE0 + index, sizeof properties->uuid.bytes);
    properties->totalGlobalMem = device_memory_bytes();
    properties->major = Device::at(device).capability() / 10;
    properties->minor = Device::at(device).capability() % 10;
    properties->multiProcessorCount = multiprocessor_count();
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return bare_call([&] { *value = attribute_value(Device::at(device), attribute); });
}

cudaError_t cudaDeviceSynchronize() {
  return runtime_call([] {
    Queue::refuse_unsafe_call();
    Device::current().synchronize();
    Device::current().throw_if_faulted();
  });
}

cudaError_t cudaDeviceReset() {
  return runtime_call([] { Device::current().reset(); });
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  return runtime_call([&] {
    find_kernel(kernel);
    require(attribute == cudaFuncAttributeMaxDynamicSharedMemorySize, cudaErrorInvalidValue,
            "attribute {} is not emulated", static_cast<int>(attribute));
    Device& device = Device::current();
    require(value >= 0 && static_cast<size_t>(value) <= device.max_shared_bytes(),
            cudaErrorInvalidValue, "sm_{} gives a block {} bytes of shared memory, not {}",
            device.capability(), device.max_shared_bytes(), value);
    device.set_shared_limit(kernel, value);
  });
}

cudaError_t cudaLaunchKernel(const void* entry, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  return runtime_call([&] {
    const Kernel kernel = find_kernel(entry);
    Device& device = Device::current();
    require(device.capability() >= 80, cudaErrorNoKernelImageForDevice,
            "the kernels are built for sm_80 and later, not sm_{}", device.capability());
    check_shape(grid, block);
    require(shared_bytes <= device.shared_limit(entry), cudaErrorInvalidValue,
            "the kernel may use {} bytes of shared memory on this device, not {}; opt in first",
            device.shared_limit(entry), shared_bytes);
    const auto* parameters = static_cast<const std::byte*>(arguments[0]);
    const Launch launch = {.kernel = kernel,
                           .grid = grid,
                           .block = block,
                           .shared_bytes = shared_bytes,
                           .parameters = {parameters, parameters + kernel.parameter_bytes},
                           .device = device.ordinal(),
                           .dropped_wait = dropped_wait()};
    Queue::on_current_device(stream)->submit(
        {with_planted_fault(kernel.launched_at.file_name(), device, [launch, &device] {
          Multiprocessor::run(launch, launch_order(device.count_launch()));
        })});
  });
}
