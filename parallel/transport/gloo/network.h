#pragma once

#include <array>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "parallel/transport/communicator.h"
#include "parallel/transport/gloo/pairs.h"
#include "parallel/transport/ring.h"

namespace lockstep {

/// A job's one connection between each two processes, which all its communicators share. A transfer
/// that is given up would block its connection, so the first failure ends the whole network. Any
/// thread may use it.
class Network {
 public:
  Network(int rank, std::vector<Socket> sockets);
  Network(const Network&) = delete;
  /// Says goodbye, and gives the others a moment to do so too.
  ~Network();

  int rank() const { return pairs_->rank; }
  int size() const { return pairs_->size; }
  const std::shared_ptr<GlooPairs>& pairs() const { return pairs_; }
  /// All ranks ask for these in the same order, and so get the same ones.
  uint32_t new_tag();
  /// Holds memory for which a transfer may yet come.
  void keep(std::shared_ptr<void> memory);

  /// Throws if any rank has failed, or one of these has died.
  void check(std::span<const int> ranks);
  bool has_left(int peer);
  /// Gives every rank the reason, and closes the connections. The first reason is returned.
  const std::string& abort(const std::string& reason) noexcept;

 private:
  /// A process's last message to each of the others: why it has failed, or nothing for a goodbye.
  struct LastWord {
    explicit LastWord(const std::shared_ptr<GlooPairs>& pairs)
        : buffer(pairs, text.data(), text.size()) {}

    std::array<char, 1024> text{};
    GlooBuffer buffer;
    bool done = false;
  };

  bool has_spoken(int peer);
  std::string find_failure(std::span<const int> ranks);
  void say_last_word(const std::string& text, bool awaits_answers);

  std::shared_ptr<GlooPairs> pairs_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<LastWord>> heard_;  ///< By rank.
  std::vector<std::unique_ptr<LastWord>> said_;
  std::vector<std::shared_ptr<void>> kept_;
  std::string failure_;
  uint32_t tags_ = 0;
};

/// Some of a network's ranks, with a tag that keeps their messages apart from all others.
struct Channel {
  Network& network;
  std::vector<int> ranks;
  uint32_t tag = network.new_tag();
  std::function<void()> poll;  ///< Called during a long wait. It may throw.

  /// This process's index in `ranks`.
  int place() const;
  /// Waits for one of a buffer's transfers. If it cannot finish, the network fails.
  void await(GlooBuffer& buffer, GlooBuffer::Way way) const;
};

/// One of a tag's slots, apart from those that Gloo's collectives use.
inline uint64_t own_slot(uint32_t tag, int index = 0) {
  return uint64_t{0x80} << 56 | uint64_t{tag} << 24 | index;
}

std::unique_ptr<Communicator> make_gloo_communicator(Channel channel);
/// Each rank sends to the one before it.
std::unique_ptr<Ring> make_gloo_ring(Channel channel);

}  // namespace lockstep
