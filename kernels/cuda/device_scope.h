#pragma once

struct CUctx_st;

namespace lockstep::cuda {

/// Selects a device for a while, on a host's thread, and then gives that thread its own context
/// back. One that had none is left with none: selecting its device again, which is 0 until it
/// chooses, would make a context there, with hundreds of megabytes of another rank's GPU.
class DeviceScope {
 public:
  /// If the device has failed, it is the next call on it that says so.
  explicit DeviceScope(int device) noexcept;
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  CUctx_st* outer_ = nullptr;
  bool restores_ = false;
};

}  // namespace lockstep::cuda
