#include <algorithm>
#include <cstring>
#include <deque>
#include <utility>

#include "parallel/transport/gloo/network.h"

namespace lockstep {
namespace {

using enum GlooBuffer::Way;

// Gloo sends nothing until the receiver has asked for it, which would cost each message a round
// trip. So a rank always has asked for this many pieces, and takes whatever part of each is used.
constexpr size_t kPieces = 32;
constexpr size_t kPieceBytes = size_t{256} << 10;

/// A message on its way: its size, and then its pieces.
struct Outgoing {
  Outgoing(const Network& network, Message content)
      : size(content.size()),
        message(std::move(content)),
        header(network.pairs(), &size, sizeof(size)),
        body(network.pairs(), message.data(), size),
        unsent(1 + (size + kPieceBytes - 1) / kPieceBytes) {}

  GlooBuffer& next_unsent() { return header_sent ? body : header; }
  void count_sent() {
    header_sent = true;
    --unsent;
  }

  uint64_t size;
  Message message;
  GlooBuffer header;
  GlooBuffer body;
  size_t unsent;
  bool header_sent = false;
};

struct Piece {
  explicit Piece(const Network& network) : buffer(network.pairs(), bytes.get(), kPieceBytes) {}

  std::unique_ptr<std::byte[]> bytes = std::make_unique_for_overwrite<std::byte[]>(kPieceBytes);
  GlooBuffer buffer;
};

class GlooRing final : public Ring {
 public:
  explicit GlooRing(Channel channel) : channel_(std::move(channel)) {
    while (pieces_.size() < kPieces) ask_for(pieces_.emplace_back(channel_.network));
  }

  void send(Message message) override {
    retire([](GlooBuffer& buffer) { return buffer.test(out) == GlooBuffer::Outcome::done; });
    Outgoing& next = outgoing_.emplace_back(channel_.network, std::move(message));
    const int to = neighbour(channel_.ranks.size() - 1);
    next.header.start(out, to, slot_);
    for (size_t offset = 0; offset < next.size; offset += kPieceBytes)
      next.body.start(out, to, slot_, offset, std::min(kPieceBytes, next.size - offset));
  }

  void flush() override {
    retire([this](GlooBuffer& buffer) {
      channel_.await(buffer, out);
      return true;
    });
  }

  Message receive() override {
    uint64_t size = 0;
    take(&size, sizeof(size));
    Message message(size);
    for (size_t offset = 0; offset < size; offset += kPieceBytes)
      take(&message[offset], std::min(kPieceBytes, size - offset));
    return message;
  }

 private:
  int neighbour(size_t distance) const {
    return channel_.ranks[(channel_.place() + distance) % channel_.ranks.size()];
  }

  void ask_for(Piece& piece) const { piece.buffer.start(in, neighbour(1), slot_); }

  void take(void* to, size_t bytes) {
    Piece& piece = pieces_[taken_++ % kPieces];
    channel_.await(piece.buffer, in);
    std::memcpy(to, piece.bytes.get(), bytes);
    ask_for(piece);
  }

  /// Drops the oldest messages, for as long as `is_sent` says so of their transfers.
  void retire(const auto& is_sent) {
    while (!outgoing_.empty() && is_sent(outgoing_.front().next_unsent())) {
      outgoing_.front().count_sent();
      if (outgoing_.front().unsent == 0) outgoing_.pop_front();
    }
  }

  Channel channel_;
  uint64_t slot_ = own_slot(channel_.tag);
  std::deque<Outgoing> outgoing_;
  std::deque<Piece> pieces_;
  size_t taken_ = 0;
};

}  // namespace

std::unique_ptr<Ring> make_gloo_ring(Channel channel) {
  return std::make_unique<GlooRing>(std::move(channel));
}

}  // namespace lockstep
