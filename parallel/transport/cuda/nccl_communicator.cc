#include "parallel/transport/cuda/nccl_communicator.h"

#include <nccl.h>

#include <array>
#include <chrono>
#include <future>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "core/dtype.h"
#include "core/fail.h"
#include "kernels/cuda/check.h"
#include "kernels/cuda/stopwatch.h"
#include "parallel/transport/backoff.h"
#include "parallel/transport/cuda/side_stream.h"
#include "parallel/transport/cuda/window.h"

namespace lockstep::cuda {
namespace {

void check_nccl(ncclResult_t status, const char* call) {
  if (status == ncclSuccess) return;
  const std::string_view detail = ncclGetLastError(nullptr);
  fail("{} failed: {}{}{}", call, ncclGetErrorString(status), detail.empty() ? "" : ": ", detail);
}

ncclDataType_t nccl_type(DType type) {
  switch (type) {
    case DType::float16:
      return ncclFloat16;
    case DType::bfloat16:
      return ncclBfloat16;
    case DType::float32:
      return ncclFloat32;
    case DType::float64:
      return ncclFloat64;
    case DType::int32:
      return ncclInt32;
    case DType::int64:
      return ncclInt64;
    default:
      reject("ranks cannot add up {}", name_of(type));
  }
}

int version_code() {
  int version = 0;
  check_nccl(ncclGetVersion(&version), "ncclGetVersion");
  return version;
}

/// Says which all-reduces to time, since timing all would slow a decode step by several percent.
/// The first of a run holds the wait for late ranks, and counts once. The layers' are alike.
class TimingSample {
 public:
  void restart() { index_ = 0; }

  /// How many all-reduces the next one stands for.
  int next_weight(bool capturing) {
    if (std::exchange(capturing_, capturing) != capturing) restart();
    const int64_t index = index_++;
    return index == 0 ? 1 : index % kPeriod == 0 ? kPeriod : 0;
  }

 private:
  static constexpr int kPeriod = 7;  ///< Odd, to fall on attention and the MLP in turn.

  int64_t index_ = 0;
  bool capturing_ = false;
};

/// NCCL's non-blocking form, in which no call waits for a peer where we could not give up.
class NcclCommunicator final : public DeviceCommunicator {
 public:
  NcclCommunicator(CudaBackend& backend, Communicator& host)
      : backend_(backend),
        host_(host),
        stopwatch_(backend.queue()),
        milestones_{CudaEvent(backend.queue()), CudaEvent(backend.queue())} {}
  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;

  // NCCL does not let go while a graph holds one of its collectives, or perhaps a peer is stuck.
  ~NcclCommunicator() override {
    try {
      if (comm_ != nullptr && used_) pass_milestone(milestones_[0]);
    } catch (const std::exception& error) {
      give_up(error.what());
    }
    backend_.stop_replaying();
    if (comm_ != nullptr && window_) window_->leave(comm_);
    // Unless it was used, some peer may never have joined.
    release(used_ ? ncclCommDestroy : ncclCommAbort);
    await_release();
  }

  std::string make_address() override {
    ncclUniqueId id{};
    check_nccl(ncclGetUniqueId(&id), "ncclGetUniqueId");
    return {id.internal, sizeof(id.internal)};
  }

  void begin_joining(const std::string& address) override {
    release(ncclCommAbort);
    await_release();
    used_ = false;
    if (window_) window_->forget();
    ncclUniqueId id{};
    address.copy(id.internal, sizeof(id.internal));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    select_device(device_);
    const ncclResult_t status = ncclCommInitRankConfig(&comm_, size(), id, rank(), &config);
    if (status != ncclInProgress) check_nccl(status, kJoining);
  }

  bool has_joined() override {
    const ncclResult_t status = state();
    if (status != ncclInProgress) check_nccl(status, kJoining);
    return status == ncclSuccess;
  }

  int rank() const override { return host_.rank(); }
  int size() const override { return host_.size(); }
  double seconds() const override { return stopwatch_.seconds(); }

  void all_reduce(void* data, size_t count, DType type) override {
    if (count == 0) return;
    const int weight = beside_ ? 0 : sample_.next_weight(backend_.queue().capturing());
    enqueue(weight, [&](cudaStream_t stream) {
      if (window_ && window_->awaits(data)) {
        finish(window_->enter(comm_));
        finish(state());  // From 2.28 on, that call claims success while it is in progress.
      }
      if (beside_) stream = side_->begin();
      finish(ncclAllReduce(data, data, count, nccl_type(type), ncclSum, comm_, stream));
      if (beside_) side_->end();
    });
  }

  Buffer allocate_sums(size_t bytes) override {
    const Ranking& ranking = backend_.choices().ranking(Operation::small_all_reduce, 0);
    if (ranking[0] != Implementation::nccl_symmetric || !Window::exists(version_code())) return {};
    // A model that is loaded again gets the same memory, since all ranks must register it together.
    if (window_) return {window_->data(), [](std::byte*) {}};
    select_device(device_);
    check_nccl(window_.emplace(device_).allocate(bytes), "ncclMemAlloc");
    return {window_->data(), [](std::byte*) {}};
  }

  void begin_beside(const std::function<void()>& sum) override {
    if (!side_) side_.emplace(backend_.queue());
    beside_ = true;  // If this throws, there are no more collectives.
    sum();
    beside_ = false;
  }

  // Only the time that the other work did not hide counts as the collective's.
  void finish_oldest() override {
    select_device(device_);
    stopwatch_.start();
    side_->await_oldest();
    stopwatch_.stop(1);
  }

  void gather(const void* from, void* to, size_t bytes) override {
    if (bytes == 0) return;
    sample_.restart();
    enqueue(1, [&](cudaStream_t stream) {
      if (rank() != 0) {
        return grouped([&] { return ncclSend(from, bytes, ncclUint8, 0, comm_, stream); });
      }
      if (from != to) {
        cuda::check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream),
                    "cudaMemcpyAsync");
      }
      receive_shares(static_cast<std::byte*>(to), bytes, stream);
    });
  }

  void broadcast(void* data, size_t bytes) override {
    if (bytes == 0) return;
    sample_.restart();
    enqueue(1, [&](cudaStream_t stream) {
      finish(ncclBroadcast(data, data, bytes, ncclUint8, 0, comm_, stream));
    });
  }

  void send(const void* data, size_t bytes, int to) override {
    enqueue(0, [&](cudaStream_t stream) {
      grouped([&] { return ncclSend(data, bytes, ncclUint8, to, comm_, stream); });
    });
  }

  void receive(void* data, size_t bytes, int from) override {
    enqueue(0, [&](cudaStream_t stream) {
      grouped([&] { return ncclRecv(data, bytes, ncclUint8, from, comm_, stream); });
    });
  }

  // Within a node NCCL does not notice that a peer has gone, so the host is asked too.
  void check() override {
    guarded([&] {
      check_nccl(state(), kCollective);
      host_.check();
    });
  }

  void abort(const std::string& reason) noexcept override {
    give_up(reason);
    host_.abort(reason);
  }

 private:
  /// So many collectives, twice over, and the kernels between them fit in the driver's queue.
  static constexpr int kMilestoneSpacing = 32;

  static constexpr const char* kCollective = "a NCCL collective";
  static constexpr const char* kJoining = "connecting the GPUs with NCCL";

  ncclResult_t state() const {
    ncclResult_t status = ncclSuccess;
    check_nccl(ncclCommGetAsyncError(comm_, &status), "ncclCommGetAsyncError");
    return status;
  }

  /// Waits until a call has queued its work, since ours must come after it. The first of a kind
  /// connects to the peers, and so waits for them.
  void finish(ncclResult_t status) {
    for (Backoff backoff; status == ncclInProgress; status = state()) {
      if (backoff.pause()) continue;
      host_.check();
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
    check_nccl(status, kCollective);
  }

  /// After any failure NCCL's state is unknown, so this rank stops its kernels and makes no more.
  template <typename Work>
  void guarded(Work work) {
    if (comm_ == nullptr) fail("{}", failure_);
    try {
      work();
    } catch (const std::exception& error) {
      give_up(error.what());
      throw;
    }
  }

  template <typename Collective>
  void enqueue(int timing_weight, Collective collective) {
    guarded([&] {
      used_ = true;
      const Queue& queue = backend_.queue();
      if (!queue.capturing()) limit_lead();
      if (timing_weight > 0) stopwatch_.start();
      collective(queue.stream());
      if (timing_weight > 0) stopwatch_.stop(timing_weight);
    });
  }

  /// With the driver's queue full behind a stuck collective, a launch would block where nothing
  /// polls. So a host that is far ahead waits here instead.
  void limit_lead() {
    if (++queued_ % kMilestoneSpacing != 0) return;
    CudaEvent& older = milestones_[queued_ / kMilestoneSpacing % milestones_.size()];
    older.wait([this] { check(); });
    older.record();
  }

  void pass_milestone(CudaEvent& milestone) {
    milestone.record();
    milestone.wait([this] { check(); });
  }

  /// Outside a group, a send or receive may claim success before its work is queued.
  template <typename Calls>
  void grouped(Calls calls) {
    check_nccl(ncclGroupStart(), "ncclGroupStart");
    const ncclResult_t status = calls();
    const ncclResult_t ended = ncclGroupEnd();
    finish(status);
    finish(ended);
  }

  void receive_shares(std::byte* to, size_t bytes, cudaStream_t stream) {
    grouped([&] {
      ncclResult_t status = ncclSuccess;
      for (int peer = 1; peer < size() && status == ncclSuccess; ++peer) {
        status = ncclRecv(to + peer * bytes, bytes, ncclUint8, peer, comm_, stream);
      }
      return status;
    });
  }

  void give_up(const std::string& reason) noexcept {
    if (comm_ == nullptr) return;
    failure_ = reason;
    release(ncclCommAbort);
  }

  /// An abort stops the kernels at once, but both calls may then block, so they get a thread.
  void release(ncclResult_t (*how)(ncclComm_t)) noexcept {
    if (comm_ == nullptr) return;
    ncclComm_t comm = std::exchange(comm_, nullptr);
    try {
      std::packaged_task<void()> task([how, comm, device = device_] {
        cudaSetDevice(device);
        how(comm);
      });
      released_ = task.get_future();
      std::thread(std::move(task)).detach();
    } catch (const std::exception&) {
      backend_.stop_replaying();
      how(comm);
    }
  }

  void await_release() const {
    if (released_.valid()) released_.wait_for(std::chrono::seconds(10));
  }

  CudaBackend& backend_;
  Communicator& host_;
  int device_ = backend_.queue().device();
  DeviceStopwatch stopwatch_;
  TimingSample sample_;
  std::array<CudaEvent, 2> milestones_;
  std::optional<Window> window_;
  std::optional<SideStream> side_;
  bool beside_ = false;
  uint64_t queued_ = 0;
  bool used_ = false;
  std::string failure_ = "the GPUs are not connected";
  std::future<void> released_;
  ncclComm_t comm_ = nullptr;  ///< Null again once released.
};

}  // namespace

std::string nccl_version() {
  const int version = version_code();
  return fmt::format("NCCL {}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

std::unique_ptr<DeviceCommunicator> make_nccl_communicator(CudaBackend& backend,
                                                           Communicator& host) {
  if (version_code() < NCCL_VERSION(2, 22, 0)) {
    reject(
        "{} ranks on GPUs need NCCL 2.22 or later, since older ones can deadlock, but {} is "
        "loaded; install a newer one, or put its folder first in LD_LIBRARY_PATH",
        host.size(), nccl_version());
  }
  return std::make_unique<NcclCommunicator>(backend, host);
}

}  // namespace lockstep::cuda
