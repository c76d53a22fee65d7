#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/logger.h"
#include "parallel/transport/socket.h"

namespace lockstep {

/// How processes find each other with no launcher. The fields are those of `Rendezvous`.
struct Meeting {
  int rank = 0;
  int size = 1;
  std::string host;
  int port = 0;
  std::string token;
  double timeout = 0;
  Logger log;
  std::function<void()> poll;
  std::vector<int> nodes;

  /// Whether the host is loopback by its spelling. What a name resolves to differs between hosts.
  bool is_local() const;
};

/// A connection to each other rank, which has proved the token. No port stays open afterwards.
std::vector<Socket> meet(const Meeting& meeting);

}  // namespace lockstep
