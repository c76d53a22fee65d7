#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "kernels/cuda/module.h"
#include "parallel/transport/communicator.h"
#include "parallel/transport/sum_lane.h"

namespace lockstep {

/// The collectives of GPUs. It makes none until `join` has returned.
class DeviceCommunicator : public Communicator, public SumLane {
 public:
  /// On rank 0: where the ranks are to meet.
  virtual std::string make_address() = 0;
  /// Drops any earlier connection, whose graphs must have gone, and begins a new one.
  virtual void begin_joining(const std::string& address) = 0;
  /// Does not wait. Throws if this rank cannot join.
  virtual bool has_joined() = 0;

  /// To and from one other rank. The back end's later work waits until that one has done its part.
  virtual void send(const void* data, size_t bytes, int to) = 0;
  virtual void receive(void* data, size_t bytes, int from) = 0;
};

/// Connects the ranks, which call this together. If one fails, or they are not connected in time,
/// all throw the same `AgreedError`.
void join(DeviceCommunicator& devices, Communicator& host, std::chrono::duration<double> timeout);

/// All that the CUDA module hands over.
class DeviceModule : public KernelModule {
 public:
  /// Makes no collective call. The communicator must go before its back end does.
  virtual std::unique_ptr<DeviceCommunicator> make_communicator(Backend& backend,
                                                                Communicator& host) const = 0;
};

/// See `load_cuda_kernels`.
inline const DeviceModule& load_cuda_module() {
  return static_cast<const DeviceModule&>(load_cuda_kernels());
}

inline const DeviceModule& load_cuda_module(const std::string& path) {
  return static_cast<const DeviceModule&>(load_cuda_kernels(path));
}

}  // namespace lockstep
