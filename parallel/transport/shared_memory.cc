#include "parallel/transport/shared_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>
#include <cstring>

#include "core/dtype.h"
#include "core/fail.h"
#include "core/futex.h"
#include "parallel/transport/backoff.h"
#include "parallel/transport/core_copy.h"

namespace lockstep {
namespace {

// Small enough that a rank can read one piece while the next is written.
constexpr size_t kPieceBytes = size_t{128} << 10;
// Below this, a second round costs more than every rank adding up everything.
constexpr size_t kScatterBytes = size_t{32} << 10;

struct Mailbox {
  alignas(128) std::atomic<uint32_t> rounds;  ///< How many its rank has entered.
  std::atomic<uint32_t> sleepers;
  /// Rounds alternate between the two. Nobody finishes round n + 1 before everybody has entered it,
  /// so the piece of round n is no longer being read when round n + 2 writes it.
  alignas(128) std::array<std::array<std::byte, kPieceBytes>, 2> pieces;
};

enum class Health : uint32_t { fine, failing, failed };

struct alignas(4096) Header {
  std::atomic<Health> health;
  std::array<char, 2048> reason;
};

class SharedMemoryCommunicator final : public Communicator {
 public:
  SharedMemoryCommunicator(std::shared_ptr<void> region, int rank, int size,
                           std::function<void()> poll)
      : region_(std::move(region)),
        header_(static_cast<Header*>(region_.get())),
        mailboxes_(reinterpret_cast<Mailbox*>(header_ + 1)),
        rank_(rank),
        size_(size),
        poll_(std::move(poll)) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  double seconds() const override { return seconds_; }

  void all_reduce(void* data, size_t count, DType type) override {
    if (size_ == 1) return;
    if (type != DType::float64) fail("ranks on the host sum float64, not {}", name_of(type));
    in_pieces(count * sizeof(double), [&](size_t offset, size_t bytes) {
      auto* values = reinterpret_cast<double*>(static_cast<std::byte*>(data) + offset);
      exchange(values, bytes);
      if (size_ > 2 && bytes > kScatterBytes) {
        sum_own_share(values, bytes / sizeof(double));
      } else {
        sum(values, 0, bytes / sizeof(double));
      }
    });
  }

  void gather(const void* from, void* to, size_t total) override {
    if (rank_ == 0 && from != to && total > 0) std::memcpy(to, from, total);
    in_pieces(total, [&](size_t offset, size_t bytes) {
      exchange(static_cast<const std::byte*>(from) + offset, rank_ == 0 ? 0 : bytes);
      for (int rank = 1; rank_ == 0 && rank < size_; ++rank) {
        std::memcpy(static_cast<std::byte*>(to) + rank * total + offset, piece(rank), bytes);
      }
    });
  }

  void broadcast(void* data, size_t total) override {
    if (size_ == 1) return;
    in_pieces(total, [&](size_t offset, size_t bytes) {
      std::byte* part = static_cast<std::byte*>(data) + offset;
      exchange(part, rank_ == 0 ? bytes : 0);
      if (rank_ != 0) std::memcpy(part, piece(0), bytes);
    });
  }

  void check() override {
    if (header_->health == Health::failed) fail("{}", header_->reason.data());
  }

  void abort(const std::string& reason) noexcept override {
    Health fine = Health::fine;
    if (!header_->health.compare_exchange_strong(fine, Health::failing)) return;
    reason.copy(header_->reason.data(), header_->reason.size() - 1);
    header_->health = Health::failed;
    for (int rank = 0; rank < size_; ++rank) {
      futex(mailboxes_[rank].rounds, FUTEX_WAKE, INT_MAX);
    }
  }

 private:
  template <typename Handler>
  void in_pieces(size_t total, Handler handle) {
    const Stopwatch stopwatch(seconds_);
    for (size_t offset = 0; offset < total; offset += kPieceBytes) {
      handle(offset, std::min(kPieceBytes, total - offset));
    }
  }

  std::byte* piece(int rank) const { return mailboxes_[rank].pieces[round_ % 2].data(); }

  /// One round: shows our bytes, and returns when every rank's piece can be read.
  void exchange(const void* data, size_t bytes) {
    check();
    ++round_;
    copy_for_other_core(piece(rank_), static_cast<const std::byte*>(data), bytes);
    Mailbox& own = mailboxes_[rank_];
    own.rounds = round_;
    if (own.sleepers > 0) futex(own.rounds, FUTEX_WAKE, INT_MAX);
    for (int rank = 0; rank < size_; ++rank) await(mailboxes_[rank]);
  }

  void await(Mailbox& mailbox) {
    const uint32_t behind = round_ - 1;
    if (mailbox.rounds != behind) return;
    for (Backoff backoff; mailbox.rounds == behind;) {
      if (backoff.pause()) continue;
      poll_();
      check();
      // The timeout covers an abort that comes between the check and the sleep.
      constexpr timespec kRecheck{.tv_sec = 0, .tv_nsec = 250'000'000};
      ++mailbox.sleepers;
      futex(mailbox.rounds, FUTEX_WAIT, behind, &kRecheck);
      --mailbox.sleepers;
    }
  }

  /// Adds in rank order, so that all ranks get the same bits even where sums are not exact.
  void sum(double* __restrict values, size_t first, size_t end) const {
    const auto part = [&](int rank) { return reinterpret_cast<const double*>(piece(rank)); };
    const double* zeroth = part(0);
    for (int rank = 1; rank < size_; ++rank) {
      const double* next = part(rank);
      if (rank == 1) {
        for (size_t i = first; i < end; ++i) values[i] = zeroth[i] + next[i];
      } else {
        for (size_t i = first; i < end; ++i) values[i] += next[i];
      }
    }
  }

  void sum_own_share(double* values, size_t count) {
    const auto first = [&](int rank) { return count * rank / size_; };
    const auto bytes = [&](int rank) { return (first(rank + 1) - first(rank)) * sizeof(double); };
    sum(values, first(rank_), first(rank_ + 1));
    exchange(values + first(rank_), bytes(rank_));
    for (int rank = 0; rank < size_; ++rank) {
      if (rank != rank_) std::memcpy(values + first(rank), piece(rank), bytes(rank));
    }
  }

  std::shared_ptr<void> region_;
  Header* header_;
  Mailbox* mailboxes_;
  int rank_;
  int size_;
  std::function<void()> poll_;
  uint32_t round_ = 0;
  double seconds_ = 0;
};

}  // namespace

size_t shared_region_bytes(int ranks) { return sizeof(Header) + ranks * sizeof(Mailbox); }

std::shared_ptr<void> map_shared_region(int descriptor, size_t bytes) {
  const int flags = descriptor < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, descriptor, 0);
  if (data == MAP_FAILED) return nullptr;
  return {data, [bytes](void* mapping) { munmap(mapping, bytes); }};
}

std::unique_ptr<Communicator> make_shared_memory_communicator(std::shared_ptr<void> region,
                                                              int rank, int size,
                                                              std::function<void()> poll) {
  return std::make_unique<SharedMemoryCommunicator>(std::move(region), rank, size, std::move(poll));
}

std::vector<std::unique_ptr<Communicator>> make_thread_communicators(
    int ranks, const std::function<void(int rank)>& poll) {
  const std::shared_ptr<void> region = map_shared_region(-1, shared_region_bytes(ranks));
  if (!region) fail("there is not enough memory to join {} ranks", ranks);
  std::vector<std::unique_ptr<Communicator>> communicators;
  communicators.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    communicators.push_back(
        make_shared_memory_communicator(region, rank, ranks, [poll, rank] { poll(rank); }));
  }
  return communicators;
}

}  // namespace lockstep
