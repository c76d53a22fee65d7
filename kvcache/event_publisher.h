#pragma once

#include <lockstep/cache_events.h>

#include <string>
#include <string_view>

#include "core/logger.h"

namespace lockstep {

/// `--kv-events-config`, with vLLM's keys.
struct KvEventsConfig {
  bool enabled = false;
  std::string endpoint;
  bool binds = true;            ///< Otherwise it connects to a subscriber that listens there.
  std::string replay_endpoint;  ///< Empty if there is no replay.
  int buffer_steps = 0;
  int hwm = 0;
  std::string topic;
  int data_parallel_rank = 0;  ///< The endpoints already allow for it.

  /// Empty text publishes nothing.
  static KvEventsConfig parse(std::string_view json);
};

/// A sink that publishes each batch of events over ZeroMQ in vLLM's format, and never waits. The
/// sockets close with its last copy. Throws if an endpoint cannot be used.
CacheEventSink publish_cache_events(const KvEventsConfig& config, const Logger& log);

}  // namespace lockstep
