#pragma once

#include <driver_types.h>

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "tests/cuda_emulator/device/stream.h"

namespace lockstep::emulator {

class Device {
 public:
  /// Throws if there is no such device.
  static Device& at(int ordinal);
  /// The calling thread's.
  static Device& current();
  static int current_ordinal();
  /// As in CUDA 12, this makes a context there.
  void make_current();
  /// Where the calling thread has a context. Null at first, though its device is then 0.
  static Device* context();
  static void set_context(Device* device);

  int ordinal() const { return ordinal_; }
  /// Its place in the machine, whichever devices this process can see.
  int physical_index() const;
  int capability() const;
  /// The most shared memory that a block can opt in to.
  size_t max_shared_bytes() const;

  /// A blocking stream and the legacy one wait for each other's earlier work.
  std::shared_ptr<Stream> make_stream(bool blocking);
  const std::shared_ptr<Stream>& legacy_stream() const { return legacy_; }
  Milestone push(Stream& stream, const Operation& operation);
  void synchronize();

  /// Runs an operation, unless an earlier one has faulted. A fault lasts until `reset`.
  void execute(const std::function<void()>& operation);
  void throw_if_faulted() const;
  void reset();

  /// The dynamic shared memory that a kernel may be launched with on this device.
  size_t shared_limit(const void* kernel);
  void set_shared_limit(const void* kernel, size_t bytes);
  uint64_t count_launch() { return launches_++; }
  /// The clock of its events, in ticks. Only they and planted slowness move it, so that whatever is
  /// chosen by its time is the same on every run.
  int64_t tick() { return ++ticks_; }
  int64_t count_captured() { return captured_++; }
  /// Of its memory pool. It is only remembered.
  std::atomic<uint64_t>& release_threshold() { return release_threshold_; }

 private:
  struct KnownStream {
    std::weak_ptr<Stream> stream;
    bool blocking;
  };

  explicit Device(int ordinal) : ordinal_(ordinal), legacy_(std::make_shared<Stream>(*this)) {}
  std::vector<Milestone> ends(bool only_blocking);

  int ordinal_;
  std::shared_ptr<Stream> legacy_;
  std::atomic<cudaError_t> fault_ = cudaSuccess;
  std::atomic<uint64_t> launches_ = 0;
  std::atomic<int64_t> ticks_ = 0;
  std::atomic<int64_t> captured_ = 0;
  std::atomic<uint64_t> release_threshold_ = 0;
  std::mutex mutex_;
  std::vector<KnownStream> streams_;
  std::map<const void*, size_t> shared_limits_;
};

inline constexpr size_t kSharedBytesWithoutOptIn = 48 << 10;

}  // namespace lockstep::emulator
