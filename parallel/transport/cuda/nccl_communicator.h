#pragma once

#include <memory>
#include <string>

#include "kernels/cuda/cuda_backend.h"
#include "parallel/transport/device_module.h"

namespace lockstep::cuda {

/// Such as "NCCL 2.28.9".
std::string nccl_version();

/// See `DeviceModule::make_communicator`.
std::unique_ptr<DeviceCommunicator> make_nccl_communicator(CudaBackend& backend,
                                                           Communicator& host);

}  // namespace lockstep::cuda
