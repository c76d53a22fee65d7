#include "tests/cuda_emulator/libraries/link.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <set>

#include "tests/cuda_emulator/failure.h"
#include "tests/cuda_emulator/settings.h"

namespace lockstep::emulator {
namespace {

/// Wakes threads of any process. It holds no lock, so one that is killed cannot jam it.
class Bell {
 public:
  void ring() {
    ++rings_;
    syscall(SYS_futex, &rings_, FUTEX_WAKE, INT32_MAX, nullptr, nullptr, 0);
  }

  template <typename Condition>
  void wait_until(Condition condition) {
    for (uint32_t seen = rings_; !condition(); seen = rings_) {
      syscall(SYS_futex, &rings_, FUTEX_WAIT, seen, nullptr, nullptr, 0);
    }
  }

 private:
  std::atomic<uint32_t> rings_;
};

/// Other processes reach the board through its maker's file descriptor.
struct BoardAddress {
  pid_t process;
  int file;
  ino_t inode;
};

BoardAddress address_in(const ncclUniqueId& id) {
  BoardAddress address;
  std::memcpy(&address, id.internal, sizeof address);
  return address;
}

ino_t inode_of(int file) {
  struct stat status = {};
  fstat(file, &status);
  return status.st_ino;
}

std::string describe(const Envelope& envelope) {
  constexpr std::array kCalls = {"ncclAllReduce", "ncclBroadcast", "ncclSend or ncclRecv"};
  return fmt::format("{} of {} elements of type {}{}", kCalls[static_cast<int>(envelope.call)],
                     envelope.count, static_cast<int>(envelope.type),
                     envelope.captured ? " in a graph" : "");
}

}  // namespace

/// One direction between two ranks, with room for one piece of a message.
struct Link::Channel {
  /// How many transfers with the receiver, in either direction, the sender's stream has started.
  std::atomic<uint64_t> started;
  std::atomic<bool> full;
  Envelope envelope;
  std::array<std::byte, size_t{256} << 10> piece;
};

/// Starts as zeros.
struct Link::Board {
  struct Seat {
    std::atomic<int> size;  ///< 0 until the rank has joined.
    pid_t process;
    size_t host;
    int physical_device;
    Bell progress;
    Bell wanted;
  };

  std::atomic<bool> file_closed;
  std::array<Seat, kMaxRanks> seats;
  std::array<Channel, size_t{kMaxRanks} * kMaxRanks> channels;
};

ncclUniqueId Link::make_id() {
  const int file = memfd_create("lockstep-emulator-nccl", MFD_CLOEXEC);
  require(file >= 0 && ftruncate(file, sizeof(Board)) == 0, ncclSystemError,
          "cannot make shared memory: {}", std::strerror(errno));
  const BoardAddress address = {getpid(), file, inode_of(file)};
  ncclUniqueId id = {};
  std::memcpy(id.internal, &address, sizeof address);
  return id;
}

Link::Link(const ncclUniqueId& id, int rank, int size)
    : rank_(rank), size_(size), operations_left_(operations_before_failure(rank)) {
  require(rank >= 0 && rank < size && size <= kMaxRanks, ncclInvalidArgument,
          "there is no rank {} of {}", rank, size);
  const BoardAddress address = address_in(id);
  const std::string path = fmt::format("/proc/{}/fd/{}", address.process, address.file);
  struct stat status = {};
  require(stat(path.c_str(), &status) == 0 && status.st_ino == address.inode, ncclSystemError,
          "the id is not a fresh one from ncclGetUniqueId");
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  mapping_ = std::make_unique<Mapping>(sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, file);
  close(file);
  board_ = reinterpret_cast<Board*>(mapping_->data());
  if (address.process == getpid()) own_file_ = address.file;
  if (!fails_to_join(rank)) {
    Board::Seat& own = board_->seats[rank];
    const char* host = std::getenv("NCCL_HOSTID");
    own.process = getpid();
    own.host = std::hash<std::string_view>()(host != nullptr ? host : "");
    own.physical_device = device_.physical_index();
    require(own.size.exchange(size) == 0, ncclInvalidUsage, "rank {} joined twice", rank);
    for (auto& seat : board_->seats) seat.progress.ring();
  }
  server_ = std::thread(&Link::serve_peers, this);
}

Link::~Link() {
  abort();
  server_.join();
  close_file();
}

void Link::close_file() {
  if (own_file_ >= 0 && !board_->file_closed.exchange(true)) close(own_file_);
}

bool Link::has_joined() {
  const auto seats = std::span(board_->seats).first(size_);
  require(seats[rank_].size != 0 || breaks_silently(), ncclSystemError, "");
  if (std::ranges::any_of(seats, [](const auto& seat) { return seat.size == 0; })) return false;
  close_file();
  std::set<std::pair<size_t, int>> devices;
  for (const auto& seat : seats) {
    require(seat.size == size_, ncclInvalidUsage, "the ranks disagree on how many they are");
    require(devices.emplace(seat.host, seat.physical_device).second, ncclInvalidUsage,
            "two ranks are on device {}", seat.physical_device);
  }
  return true;
}

void Link::wait_for_peers() {
  board_->seats[rank_].progress.wait_until([&] { return has_joined(); });
}

bool Link::shares_process() const {
  return std::ranges::count(board_->seats, getpid(), &Board::Seat::process) > 1;
}

Link::Channel& Link::channel(int from, int to) const {
  return board_->channels[from * kMaxRanks + to];
}

void Link::expect(const Milestone& milestone, std::vector<int> peers) {
  {
    const std::lock_guard lock(mutex_);
    expected_.push_back({milestone, std::move(peers)});
    last_expected_ = milestone;
  }
  board_->seats[rank_].wanted.ring();
}

/// Streams are lazy, and this rank's host may not be waiting for its own. So a peer that starts a
/// transfer counts as waiting for this rank's side of it.
void Link::serve_peers() {
  std::array<uint64_t, kMaxRanks> served{};
  const auto is_wanted = [&] {
    for (int peer = 0; peer < size_; ++peer) {
      if (channel(peer, rank_).started > served[peer]) return true;
    }
    return false;
  };
  board_->seats[rank_].wanted.wait_until([&] {
    const std::lock_guard lock(mutex_);
    for (; !expected_.empty() && is_wanted(); expected_.pop_front()) {
      expected_.front().milestone.demand();
      for (const int peer : expected_.front().peers) ++served[peer];
    }
    return aborted_.load();
  });
}

/// Moves a piece if the channel allows. A send is done only once it has been received, since NCCL
/// promises no buffering.
bool Link::advance(const Transfer& transfer, size_t& done) {
  Channel& pipe = transfer.sends ? channel(rank_, transfer.peer) : channel(transfer.peer, rank_);
  if (done < transfer.data.size() && pipe.full != transfer.sends) {
    const size_t bytes = std::min(pipe.piece.size(), transfer.data.size() - done);
    if (transfer.sends) {
      pipe.envelope = transfer.envelope;
      std::memcpy(pipe.piece.data(), &transfer.data[done], bytes);
    } else {
      require(pipe.envelope == transfer.envelope, ncclInvalidUsage,
              "rank {} is in {}, but rank {} in {}", rank_, describe(transfer.envelope),
              transfer.peer, describe(pipe.envelope));
      std::memcpy(&transfer.data[done], pipe.piece.data(), bytes);
    }
    done += bytes;
    pipe.full = transfer.sends;
    board_->seats[transfer.peer].progress.ring();
  }
  return done == transfer.data.size() && !(transfer.sends && pipe.full);
}

bool Link::exchange(std::span<const Transfer> transfers) {
  if (aborted_) return false;
  if (operations_left_ && (*operations_left_)-- == 0) {
    return hang(breaks_silently() ? ncclSuccess : ncclRemoteError);
  }
  for (const Transfer& transfer : transfers) {
    ++channel(rank_, transfer.peer).started;
    board_->seats[transfer.peer].wanted.ring();
  }
  std::vector<size_t> done(transfers.size());
  std::vector<bool> finished(transfers.size());
  const auto advance_all = [&] {
    std::set<std::pair<int, bool>> busy_channels;
    for (size_t i = 0; i < transfers.size(); ++i) {
      const std::pair channel = {transfers[i].peer, transfers[i].sends};
      if (finished[i] || busy_channels.contains(channel)) continue;
      finished[i] = advance(transfers[i], done[i]);
      if (!finished[i]) busy_channels.insert(channel);
    }
    return busy_channels.empty();
  };
  try {
    board_->seats[rank_].progress.wait_until([&] { return aborted_ || advance_all(); });
  } catch (const Failure<ncclResult_t>& failure) {
    report("NCCL", failure.what());
    return hang(failure.status());
  }
  return !aborted_;
}

bool Link::hang(ncclResult_t error) {
  error_ = error;
  board_->seats[rank_].progress.wait_until([&] { return aborted_.load(); });
  return false;
}

void Link::abort() {
  aborted_ = true;
  board_->seats[rank_].progress.ring();
  board_->seats[rank_].wanted.ring();
}

std::shared_ptr<void> Link::hold() {
  ++holds_;
  return {nullptr, [link = shared_from_this()](void*) {
            --link->holds_;
            link->holds_.notify_all();
          }};
}

void Link::wait_for_holds() {
  for (int holds = holds_; holds > 0; holds = holds_) holds_.wait(holds);
}

void Link::drain() {
  std::unique_lock lock(mutex_);
  const Milestone last = last_expected_;
  lock.unlock();
  last.wait();
}

}  // namespace lockstep::emulator
