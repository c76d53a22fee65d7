#pragma once

#include <poll.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "parallel/transport/socket.h"

namespace lockstep {

/// Waits on sockets, for a limited time in all.
class Deadline {
 public:
  /// `poll` is called several times a second, and may throw.
  Deadline(double seconds, std::function<void()> poll)
      : seconds_(seconds), poll_(std::move(poll)) {}

  /// One that starts now, and passes no later than this.
  Deadline within(double seconds) const { return {std::min(seconds, seconds_ - waited()), poll_}; }
  double waited() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }
  bool passed() const { return waited() >= seconds_; }

  /// Waits a moment for one of the events, and says whether it came.
  bool nap(std::span<pollfd> events = {}) const {
    constexpr int kMilliseconds = 100;
    if (poll_) poll_();
    return ::poll(events.data(), events.size(), kMilliseconds) > 0;
  }

  bool await(const Socket& socket, short event) const {
    pollfd awaited{.fd = socket.get(), .events = event};
    while (!nap({&awaited, 1})) {
      if (passed()) return false;
    }
    return true;
  }

  // These are false if the time or the connection ends first.

  bool read(const Socket& socket, std::string& text, size_t size) const {
    for (text.clear(); text.size() < size;) {
      if (!await(socket, POLLIN) || !socket.read_up_to(text, size)) return false;
    }
    return true;
  }

  bool write(const Socket& socket, std::string_view bytes) const {
    while (socket.write_some(bytes)) {
      if (bytes.empty()) return true;
      if (!await(socket, POLLOUT)) break;
    }
    return false;
  }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::time_point start_ = Clock::now();
  double seconds_;
  std::function<void()> poll_;
};

}  // namespace lockstep
