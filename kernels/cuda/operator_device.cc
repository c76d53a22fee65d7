#include "kernels/cuda/operator_device.h"

#include <atomic>
#include <cstdint>
#include <optional>
#include <utility>

#include "core/fail.h"
#include "kernels/cuda/check.h"
#include "kernels/cuda/device_scope.h"
#include "kernels/cuda/devices.h"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/operator_kernels.h"

namespace lockstep::cuda {
namespace {

/// Allows allocation on this thread while a graph is being captured, as it is when a host's first
/// call of an operator is inside one.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

/// By default the allocator gives all its free memory back to the system whenever the host waits
/// for the device, so a decode loop would map its scratch memory afresh for every token.
void keep_scratch_between_calls(int device) {
  uint64_t wanted = uint64_t{64} << 20;
  cudaMemPool_t pool = nullptr;
  check(cudaDeviceGetMemPool(&pool, device), "cudaDeviceGetMemPool");
  uint64_t kept = 0;
  check(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept),
        "cudaMemPoolGetAttribute");
  if (kept >= wanted) return;
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &wanted),
        "cudaMemPoolSetAttribute");
}

class CudaOperatorDevice final : public OperatorDevice {
 public:
  explicit CudaOperatorDevice(int device) : device_(device) {
    const DeviceScope scope(device_);
    const RelaxedCapture relaxed;
    queue_.emplace(device_, nullptr);
    keep_scratch_between_calls(device_);
    void* memory = nullptr;
    check(cudaHostAlloc(&memory, sizeof(IndexFault), cudaHostAllocMapped), "cudaHostAlloc");
    fault_.reset(new (memory) IndexFault);
  }

  ~CudaOperatorDevice() override {
    const DeviceScope scope(device_);
    fault_.reset();
  }

  void set_stream(void* stream) override {
    if (stream == queue_->stream()) return;
    const DeviceScope scope(device_);
    queue_.emplace(device_, static_cast<cudaStream_t>(stream));
  }

  Buffer scratch(size_t bytes) override {
    const DeviceScope scope(device_);
    Buffer buffer = queue_->scratch(bytes);
    // The default stream is the current device's, so the release needs the scope too.
    return {buffer.release(), [device = device_, release = buffer.get_deleter()](std::byte* data) {
              const DeviceScope releasing(device);
              release(data);
            }};
  }

  void prepare(const PrepareArgs& args) override {
    reject_earlier_fault();
    run(cuda::prepare, args, fault_.get());
  }

  void check_indices(const CheckIndicesArgs& args) override {
    reject_earlier_fault();
    run(cuda::check_indices, args, fault_.get());
  }

  IndexFault take_fault() override {
    const DeviceScope scope(device_);
    check(cudaStreamSynchronize(queue_->stream()), "cudaStreamSynchronize");
    return std::exchange(*fault_, {});
  }

  void store_heads(const StoreHeadsArgs& args) override { run(cuda::store_heads, args); }
  void attend(const AttendArgs& args) override { run(cuda::attend, args); }
  void clear_padding(const ClearPaddingArgs& args) override { run(cuda::clear_padding, args); }
  void merge_states(const MergeStatesArgs& args) override { run(cuda::merge_states, args); }
  void copy_pairs(const CopyPairsArgs& args) override { run(cuda::copy_pairs, args); }

  void copy_bytes(const void* from, void* to, size_t bytes) override {
    const DeviceScope scope(device_);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, queue_->stream()), "cudaMemcpyAsync");
  }

 private:
  /// So that a host that never asks still learns of it. This waits only if there has been one.
  void reject_earlier_fault() {
    if (std::atomic_ref(fault_->name).load(std::memory_order_relaxed) == nullptr) return;
    if (const DeviceScope scope(device_); queue_->capturing()) return;
    const IndexFault fault = take_fault();
    reject_field(
        fault.name,
        "an earlier call gave no result, since row {} of its {} has {}, which does not fit "
        "{}; check_indices after each call finds which",
        fault.row, fault.name, fault.value, fault.source);
  }

  template <typename Operation, typename... Args>
  void run(Operation operation, const Args&... args) {
    const DeviceScope scope(device_);
    operation(args..., *queue_);
  }

  int device_;
  std::optional<Queue> queue_;
  /// In mapped host memory, which has the same address on the device. A kernel touches it only
  /// after a fault, so a good call pays nothing for it.
  Handle<IndexFault*, cudaFreeHost> fault_;
};

}  // namespace

std::unique_ptr<OperatorDevice> make_operator_device(int device) {
  require_device(device);
  return std::make_unique<CudaOperatorDevice>(device);
}

}  // namespace lockstep::cuda
