#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/logger.h"
#include "launch/server/serve.h"

// One port before several replicas, which moves a request when its replica fails it.
namespace lockstep::front {

struct FrontOptions {
  std::vector<std::string> worker_urls;  ///< If there are none, the front starts its own,
  int replicas = 1;                      ///< so many,
  std::vector<std::string> arguments;    ///< each as this program with these words.
  double hung_seconds = 300;             ///< One of those that is silent for so long is killed.

  int max_resumptions = 3;
  double wait_seconds = 60;  ///< For a replica, while none is up.
  double probe_seconds = 5;  ///< For the answer to a health check.
  std::optional<uint64_t> seed;
  std::string metrics_prefix;
};

/// Serves as `Server::run` does.
void run_front(const ServeOptions& serve, const FrontOptions& options, const Logger& log);

}  // namespace lockstep::front
