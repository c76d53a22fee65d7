#pragma once

#include <nccl.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "tests/cuda_emulator/device/device.h"
#include "tests/cuda_emulator/mapping.h"

namespace lockstep::emulator {

/// What the two ends of a transfer must agree on.
struct Envelope {
  enum class Call : int32_t { all_reduce, broadcast, send_or_receive };

  Call call{};
  ncclDataType_t type{};
  size_t count = 0;
  bool captured = false;

  bool operator==(const Envelope&) const = default;
};

/// One message to or from a peer. Every collective is a set of these.
struct Transfer {
  int peer = 0;
  bool sends = false;
  Envelope envelope;
  std::span<std::byte> data;
};

/// One rank's end of a communicator. Ranks meet in shared memory that has no name on disk, so they
/// may be threads or processes.
///
/// As over NVLink, a rank learns nothing when a peer fails, aborts or dies: its stream stays in the
/// collective until it aborts too.
class Link : public std::enable_shared_from_this<Link> {
 public:
  static ncclUniqueId make_id();

  Link(const ncclUniqueId& id, int rank, int size);
  ~Link();

  /// Whether all ranks have come. Throws if this one fails to, or they do not fit together.
  bool has_joined();
  void wait_for_peers();
  bool shares_process() const;

  int rank() const { return rank_; }
  int size() const { return size_; }
  Device& device() const { return device_; }

  /// Notes where a stream will make transfers with these peers, so that one of them can ask for it.
  void expect(const Milestone& milestone, std::vector<int> peers);
  /// Makes the transfers, all at once. Returns false if the link was aborted first.
  bool exchange(std::span<const Transfer> transfers);

  ncclResult_t error() const { return error_; }
  void abort();
  /// Waits for everything that was expected.
  void drain();

  /// NCCL does not finish ending a communicator while a graph that captured it is left. Each
  /// operation carries a hold, and only a graph keeps one once the operation is queued.
  std::shared_ptr<void> hold();
  void wait_for_holds();

 private:
  static constexpr int kMaxRanks = 16;
  struct Channel;
  struct Board;

  struct Expected {
    Milestone milestone;
    std::vector<int> peers;
  };

  Channel& channel(int from, int to) const;
  void close_file();
  bool advance(const Transfer& transfer, size_t& done);
  bool hang(ncclResult_t error);
  void serve_peers();

  int rank_;
  int size_;
  Device& device_ = Device::current();
  std::unique_ptr<Mapping> mapping_;
  Board* board_;
  int own_file_ = -1;  ///< Behind the id, if this process made that.
  std::optional<int64_t> operations_left_;
  std::atomic<ncclResult_t> error_ = ncclSuccess;
  std::atomic<bool> aborted_ = false;
  std::atomic<int> holds_ = 0;

  std::mutex mutex_;
  std::deque<Expected> expected_;
  Milestone last_expected_;
  std::thread server_;
};

}  // namespace lockstep::emulator
