#include "parallel/transport/mpi_ring.h"

#include <cstdint>
#include <deque>
#include <tuple>
#include <utility>

#include "parallel/transport/mpi_calls.h"

namespace lockstep {
namespace {

// Over TCP, MPI sends a piece this small at once. A larger one would cost a round trip, and wait
// until both ranks have finished computing.
constexpr size_t kPieceBytes = size_t{32} << 10;

/// A message on its way: its size, and then its pieces.
struct Transfer {
  uint64_t size = 0;
  Message message;
  std::vector<MPI_Request> requests;

  bool finished() {
    int done = 0;
    check_mpi(
        MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE),
        "MPI_Testall");
    return done != 0;
  }
};

/// MPI may use this long after we gave up, so a failure leaves it to MPI for good.
struct LentMemory {
  std::deque<Transfer> outgoing;
  Transfer incoming;
};

class MpiRing final : public Ring {
 public:
  MpiRing(MPI_Comm parent, std::function<void()> poll) : comm_(parent), poll_(std::move(poll)) {}
  ~MpiRing() override {
    if (lent_->outgoing.empty() && lent_->incoming.requests.empty() && is_sound()) return;
    comm_.abandon();
    std::ignore = lent_.release();
  }

  void send(Message message) override {
    require_usable();
    std::deque<Transfer>& outgoing = lent_->outgoing;
    while (!outgoing.empty() && outgoing.front().finished()) outgoing.pop_front();
    Transfer& transfer = outgoing.emplace_back();
    transfer.size = message.size();
    transfer.message = std::move(message);
    const auto start = [&](const void* data, size_t bytes) {
      check_mpi(MPI_Isend(data, static_cast<int>(bytes), MPI_BYTE,
                          (comm_.rank() + comm_.size() - 1) % comm_.size(), 0, comm_.get(),
                          &transfer.requests.emplace_back(MPI_REQUEST_NULL)),
                "MPI_Isend");
    };
    start(&transfer.size, sizeof(transfer.size));
    in_pieces(transfer.message, start);
  }

  void flush() override {
    require_usable();
    for (auto& outgoing = lent_->outgoing; !outgoing.empty(); outgoing.pop_front())
      await(outgoing.front());
  }

  Message receive() override {
    require_usable();
    Transfer& transfer = lent_->incoming;
    const auto start = [&](void* data, size_t bytes) {
      check_mpi(
          MPI_Irecv(data, static_cast<int>(bytes), MPI_BYTE, (comm_.rank() + 1) % comm_.size(), 0,
                    comm_.get(), &transfer.requests.emplace_back(MPI_REQUEST_NULL)),
          "MPI_Irecv");
    };
    start(&transfer.size, sizeof(transfer.size));
    await(transfer);
    transfer.message.resize(transfer.size);
    in_pieces(transfer.message, start);
    await(transfer);
    transfer.requests.clear();
    return std::exchange(transfer.message, {});
  }

 private:
  static void in_pieces(Message& message, const auto& start) {
    for (size_t offset = 0; offset < message.size(); offset += kPieceBytes)
      start(&message[offset], std::min(kPieceBytes, message.size() - offset));
  }

  /// After a failure, messages may be on their way that nobody has asked for.
  bool is_sound() const {
    try {
      poll_();
      return true;
    } catch (const std::exception&) {
      return false;
    }
  }

  void require_usable() const {
    if (!lent_->incoming.requests.empty()) fail("an earlier transfer did not finish");
    if (finalised()) fail("MPI has been finalised; destroy engines before MPI_Finalize");
  }

  void await(Transfer& transfer) {
    nap_until([&] { return transfer.finished(); },
              [this](double /*waited*/) {
                poll_();
                return true;
              });
  }

  OwnComm comm_;
  std::function<void()> poll_;
  std::unique_ptr<LentMemory> lent_ = std::make_unique<LentMemory>();
};

}  // namespace

std::unique_ptr<Ring> make_mpi_ring(MPI_Comm parent, std::function<void()> poll) {
  return std::make_unique<MpiRing>(parent, std::move(poll));
}

}  // namespace lockstep
