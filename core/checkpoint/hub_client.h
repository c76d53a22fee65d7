#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "core/checkpoint/hub_cache.h"
#include "core/logger.h"

namespace lockstep {

struct HubReply {
  long status = 0;                             ///< 0 if the transfer failed or was stopped.
  std::map<std::string, std::string> headers;  ///< Names are in lower case.
  std::string failure;                         ///< What went wrong, in words.
  bool transient = false;                      ///< Another try may do better.

  bool ok() const { return status == 200 || status == 206; }
  /// Empty if there is no such header.
  std::string header(const std::string& name) const;
  std::optional<uint64_t> number(const std::string& name) const;
};

/// Takes a piece of a file and its offset, and returns whether to go on.
using BodySink = std::function<bool(uint64_t offset, std::string_view bytes)>;

/// HTTP requests to a hub, over one kept connection. The token goes only to the hub's own origin.
class HubClient {
 public:
  explicit HubClient(HubSettings settings);

  std::string file_url(const std::string& model, const std::string& revision,
                       const std::string& file) const;

  /// Asks about a file. A redirect to where a large file is stored counts as a 200, since it is
  /// the reply that describes the file. A `timeout_seconds` of 0 waits while there is hope.
  HubReply head(const std::string& url, long timeout_seconds = 0);
  /// Fetches a file from `offset` on. A server without ranges starts again at 0. A reply that says
  /// it is of a file of another size, as a proxy's error page does, is a failure.
  HubReply get(const std::string& url, uint64_t offset, uint64_t size, const BodySink& sink);

 private:
  struct Transfer;
  HubReply follow(std::string url, const Transfer& blank);
  void perform(const std::string& url, Transfer& transfer);

  HubSettings settings_;
  std::unique_ptr<void, void (*)(void*)> curl_;
};

/// Spaces out the tries of one request.
class Backoff {
 public:
  explicit Backoff(Logger log) : log_(std::move(log)) {}

  /// Sleeps before the next try, or returns false if there should be none.
  bool wait(const HubReply& reply, std::string_view file);
  void reset() { tries_ = 0; }

 private:
  Logger log_;
  int tries_ = 0;
};

}  // namespace lockstep
