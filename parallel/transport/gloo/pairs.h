#pragma once

// Gloo's own listeners take whoever comes first, and a stranger's bytes end the process. So its TCP
// transport is given connections that have proved the job's token. All that depends on the inside
// of that transport is here.

#include <gloo/transport/tcp/context.h>
#include <gloo/transport/tcp/unbound_buffer.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "parallel/transport/socket.h"

namespace lockstep {

/// Gloo's connections from this process to every other.
class GlooPairs final : public gloo::transport::tcp::Context {
 public:
  /// There is a socket for each rank but this one.
  GlooPairs(int own_rank, std::vector<Socket> sockets);

  bool is_closed(int peer);
  /// Fails all transfers, whose memory Gloo then leaves alone.
  void close_all();
};

/// Memory that Gloo sends or receives. A transfer that cannot start fails like one that has.
class GlooBuffer : public gloo::transport::tcp::UnboundBuffer {
 public:
  enum class Way { in, out };
  enum class Outcome { pending, done, failed };

  GlooBuffer(const std::shared_ptr<GlooPairs>& pairs, void* data, size_t bytes)
      : UnboundBuffer(pairs, data, bytes) {}

  void start(Way way, int peer, uint64_t slot, size_t offset = 0,
             size_t bytes = kUnspecifiedByteCount);
  /// Each transfer is `done` once. Unlike Gloo's own waits, one that runs out does no harm.
  Outcome test(Way way, std::chrono::milliseconds longest = {});
  /// Gloo's words, once it has failed.
  std::string failure();
};

}  // namespace lockstep
