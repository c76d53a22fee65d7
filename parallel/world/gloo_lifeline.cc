#include "parallel/world/gloo_lifeline.h"

#include <deque>
#include <vector>

namespace lockstep {
namespace {

using enum GlooBuffer::Way;
using enum GlooBuffer::Outcome;

struct Letter {
  explicit Letter(const Network& network) : buffer(network.pairs(), &pulse, sizeof(pulse)) {}

  Pulse pulse;
  GlooBuffer buffer;
};

struct Peer {
  Peer(const Network& network, int its_rank)
      : rank(its_rank), incoming(network), outgoing(network), farewell(network) {}

  int rank;
  Letter incoming;
  Letter outgoing;
  Letter farewell;  ///< It says nothing, so one serves both ways.
  Pulse latest;
  bool sending = false;
};

class GlooLifeline final : public Lifeline {
 public:
  explicit GlooLifeline(Network& network) : network_(network) {
    network.keep(peers_);  // So neither side has to wait for the other's last pulse.
    for (int rank = 0; rank < network.size(); ++rank) {
      if (!hears(network.rank(), rank)) continue;
      Peer& peer = peers_->emplace_back(network, rank);
      peer.incoming.buffer.start(in, rank, pulse_slot());
      peer.farewell.buffer.start(in, rank, farewell_slot(), 0, 0);
    }
  }

  void exchange(std::span<Pulse> pulses) override {
    std::vector<int> present;
    for (Peer& peer : *peers_) {
      if (peer.farewell.buffer.test(in) == done || network_.has_left(peer.rank))
        peer.latest.activity = Activity::unseen;
      if (peer.latest.activity != Activity::unseen) {
        trade(peer, pulses[network_.rank()]);
        present.push_back(peer.rank);
      }
      pulses[peer.rank] = peer.latest;
    }
    network_.check(present);
  }

  void close(const std::string& failure, double /*seconds*/) noexcept override {
    if (!failure.empty()) network_.abort(failure);
    for (Peer& peer : *peers_) peer.farewell.buffer.start(out, peer.rank, farewell_slot(), 0, 0);
  }

 private:
  uint64_t pulse_slot() const { return own_slot(tag_, 0); }
  uint64_t farewell_slot() const { return own_slot(tag_, 1); }

  void trade(Peer& peer, const Pulse& own) const {
    if (peer.incoming.buffer.test(in) == done) {
      peer.latest = peer.incoming.pulse;
      peer.incoming.buffer.start(in, peer.rank, pulse_slot());
    }
    if (peer.sending && peer.outgoing.buffer.test(out) != done) return;
    peer.sending = true;
    peer.outgoing.pulse = own;
    peer.outgoing.buffer.start(out, peer.rank, pulse_slot());
  }

  Network& network_;
  uint32_t tag_ = network_.new_tag();
  std::shared_ptr<std::deque<Peer>> peers_ = std::make_shared<std::deque<Peer>>();
};

}  // namespace

std::unique_ptr<Lifeline> make_gloo_lifeline(Network& network) {
  return std::make_unique<GlooLifeline>(network);
}

}  // namespace lockstep
