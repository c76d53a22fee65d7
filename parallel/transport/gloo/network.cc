#include "parallel/transport/gloo/network.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "core/fail.h"

namespace lockstep {

using namespace std::chrono_literals;
using enum GlooBuffer::Way;
using enum GlooBuffer::Outcome;

Network::Network(int rank, std::vector<Socket> sockets)
    : pairs_(std::make_shared<GlooPairs>(rank, std::move(sockets))) {
  for (int peer = 0; peer < size(); ++peer) {
    heard_.push_back(std::make_unique<LastWord>(pairs_));
    said_.push_back(std::make_unique<LastWord>(pairs_));
    if (peer != rank) heard_[peer]->buffer.start(in, peer, own_slot(0));
  }
}

Network::~Network() {
  // A launcher ends the job when one process exits with an error, perhaps before rank 0 says why.
  if (failure_.empty()) say_last_word("", true);
}

uint32_t Network::new_tag() {
  const std::scoped_lock lock(mutex_);
  return ++tags_;
}

void Network::keep(std::shared_ptr<void> memory) {
  const std::scoped_lock lock(mutex_);
  kept_.push_back(std::move(memory));
}

void Network::check(std::span<const int> ranks) {
  if (const std::string found = find_failure(ranks); !found.empty()) fail("{}", abort(found));
}

bool Network::has_left(int peer) {
  const std::scoped_lock lock(mutex_);
  return has_spoken(peer);
}

const std::string& Network::abort(const std::string& reason) noexcept {
  const std::scoped_lock lock(mutex_);
  if (failure_.empty()) {
    failure_ = reason.empty() ? "a rank gave up" : reason;
    say_last_word(failure_, false);
  }
  return failure_;
}

bool Network::has_spoken(int peer) {
  LastWord& word = *heard_[peer];
  return word.done = word.done || word.buffer.test(in) == done;
}

std::string Network::find_failure(std::span<const int> ranks) {
  const std::scoped_lock lock(mutex_);
  if (!failure_.empty()) return failure_;
  // In this order, the last word of a rank that has closed is sure to be seen.
  const auto dead = std::ranges::find_if(ranks, [&](int peer) {
    return peer != rank() && pairs_->is_closed(peer) && !has_spoken(peer);
  });
  for (int peer = 0; peer < size(); ++peer) {
    if (has_spoken(peer) && heard_[peer]->text[0] != 0) return heard_[peer]->text.data();
  }
  if (dead == ranks.end()) return {};
  return fmt::format("rank {} has died, or its connection was cut; its node's log may say why",
                     *dead);
}

void Network::say_last_word(const std::string& text, bool awaits_answers) {
  std::vector<int> waiting;
  for (int peer = 0; peer < size(); ++peer) {
    if (peer == rank()) continue;
    LastWord& word = *said_[peer];
    text.copy(word.text.data(), word.text.size() - 1);
    word.buffer.start(out, peer, own_slot(0));
    waiting.push_back(peer);
  }
  const auto parted = [&](int peer) {
    LastWord& word = *said_[peer];
    word.done = word.done || word.buffer.test(out) == done;
    return pairs_->is_closed(peer) || (word.done && (!awaits_answers || has_spoken(peer)));
  };
  const auto limit = std::chrono::steady_clock::now() + (awaits_answers ? 2s : 1s);
  for (;; std::this_thread::sleep_for(1ms)) {
    std::erase_if(waiting, parted);
    if (waiting.empty() || std::chrono::steady_clock::now() > limit) break;
  }
  pairs_->close_all();
}

int Channel::place() const {
  return static_cast<int>(std::ranges::find(ranks, network.rank()) - ranks.begin());
}

void Channel::await(GlooBuffer& buffer, GlooBuffer::Way way) const {
  for (GlooBuffer::Outcome outcome{}; (outcome = buffer.test(way, 100ms)) != done;) {
    try {
      poll();
      network.check(ranks);
      if (outcome == pending) continue;
      for (const int peer : ranks) {
        if (network.has_left(peer)) fail("rank {} has left the job; its log may say why", peer);
      }
      fail("rank {}: {}", network.rank(), buffer.failure());
    } catch (const std::exception& error) {
      network.abort(error.what());  // Before the buffer goes.
      throw;
    }
  }
}

}  // namespace lockstep
