#include "parallel/world/mpi_lifeline.h"

#include <cstddef>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "parallel/transport/mpi_calls.h"

namespace lockstep {
namespace {

constexpr int kTag = 0;

/// Only a farewell has a failure, and only so much of that is sent as is used.
struct Message {
  Pulse pulse;
  std::array<char, 1024> failure{};
};

struct Letter {
  Message message;
  MPI_Request request = MPI_REQUEST_NULL;

  bool is_sent() {
    int done = 0;
    MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    return done != 0;
  }
};

/// Each side's last message is a farewell, which the other answers with its own. So no message is
/// left on its way when the communicator is freed, and neither waits for the other's host.
struct Peer {
  Letter pulse;
  Letter farewell;
  Pulse latest;
  bool told = false;

  bool has_left() const { return latest.activity == Activity::unseen; }
};

class MpiLifeline final : public Lifeline {
 public:
  explicit MpiLifeline(MPI_Comm parent)
      : comm_(parent), peers_(std::make_unique<std::vector<Peer>>(comm_.size())) {}
  ~MpiLifeline() override {
    if (comm_.abandoned()) std::ignore = peers_.release();  // MPI may yet read the letters.
  }

  void exchange(std::span<Pulse> pulses) override {
    if (finalised()) fail("MPI has been finalised; destroy engines before MPI_Finalize");
    receive();
    if (!failure_.empty()) fail("{}", failure_);
    each_peer([&](int rank, Peer& peer) {
      pulses[rank] = peer.latest;
      if (peer.has_left()) {
        say_farewell(rank, {});
      } else if (peer.pulse.is_sent()) {
        peer.pulse.message.pulse = pulses[comm_.rank()];
        send(rank, peer.pulse, 0);
      }
    });
  }

  void close(const std::string& failure, double seconds) noexcept override {
    if (finalised()) return;
    each_peer([&](int rank, Peer&) { say_farewell(rank, failure); });
    const auto parted = [&] {
      receive();
      bool all = true;
      each_peer([&](int, Peer& peer) {
        all &= peer.pulse.is_sent() && peer.farewell.is_sent();
        all &= peer.has_left() || !failure.empty();
      });
      return all;
    };
    const bool in_time = nap_until(parted, [&](double waited) { return waited < seconds; });
    if (!in_time || !failure.empty()) comm_.abandon();
  }

 private:
  template <typename Visit>
  void each_peer(const Visit& visit) {
    for (int rank = 0; rank < comm_.size(); ++rank) {
      if (hears(comm_.rank(), rank)) visit(rank, (*peers_)[rank]);
    }
  }

  /// A send that fails shows as silence at the other end.
  void send(int rank, Letter& letter, size_t failure_size) {
    MPI_Isend(&letter.message, static_cast<int>(offsetof(Message, failure) + failure_size),
              MPI_BYTE, rank, kTag, comm_.get(), &letter.request);
  }

  void say_farewell(int rank, const std::string& failure) {
    Peer& peer = (*peers_)[rank];
    if (std::exchange(peer.told, true)) return;
    Message& message = peer.farewell.message;
    message.pulse.activity = Activity::unseen;
    send(rank, peer.farewell, failure.copy(message.failure.data(), message.failure.size() - 1));
  }

  void receive() {
    // A probe that finds nothing may itself take in a message, which only the next one finds.
    for (int misses = 0; misses < 3;) {
      int arrived = 0;
      MPI_Status status;
      MPI_Iprobe(MPI_ANY_SOURCE, kTag, comm_.get(), &arrived, &status);
      misses = arrived ? 0 : misses + 1;
      if (!arrived) continue;
      Message message;
      MPI_Recv(&message, sizeof(message), MPI_BYTE, status.MPI_SOURCE, kTag, comm_.get(),
               MPI_STATUS_IGNORE);
      (*peers_)[status.MPI_SOURCE].latest = message.pulse;
      if (failure_.empty()) failure_ = message.failure.data();
    }
  }

  OwnComm comm_;
  std::unique_ptr<std::vector<Peer>> peers_;  ///< By rank.
  std::string failure_;
};

}  // namespace

std::unique_ptr<Lifeline> make_mpi_lifeline(MPI_Comm parent) {
  return std::make_unique<MpiLifeline>(parent);
}

}  // namespace lockstep
