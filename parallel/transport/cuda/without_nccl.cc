// Takes the place of nccl_communicator.cc where the toolkit comes without NCCL.

#include "core/fail.h"
#include "parallel/transport/cuda/nccl_communicator.h"

namespace lockstep::cuda {

std::string nccl_version() { return "no NCCL"; }

std::unique_ptr<DeviceCommunicator> make_nccl_communicator(CudaBackend& /*backend*/,
                                                           Communicator& host) {
  reject("{} ranks on GPUs need NCCL, which this build lacks; install it and build again",
         host.size());
}

}  // namespace lockstep::cuda
