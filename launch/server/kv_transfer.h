#pragma once

// Prefill on one server and decode on another. The first leases each prompt's cache under a secret
// name, which a proxy passes on in `kv_transfer_params`, and the second fetches it by that name.

#include <lockstep/engine.h>

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "core/json.h"
#include "core/logger.h"
#include "launch/openai/byte_budget.h"
#include "launch/server/http.h"
#include "launch/server/kv_leases.h"
#include "launch/server/kv_transfer_config.h"

namespace lockstep {

/// A lease's id follows it.
inline constexpr std::string_view kOneCache = "/kv_cache/";

struct KvTransferParams {
  bool do_remote_decode = false;
  bool do_remote_prefill = false;
  std::string remote_address;  ///< It only chooses among the operator's peers.
  std::string remote_request_id;
};

/// Reads `kv_transfer_params`, and takes it out of the body. Throws if the server, whose `config`
/// may be null, cannot do what it asks.
KvTransferParams take_kv_transfer_params(Json& body, const KvTransferConfig* config);

/// A server's part in that. Any thread may use it. A `key` stands for a request's API key.
class KvTransfer {
 public:
  KvTransfer(std::shared_ptr<const KvTransferConfig> config, Engine& engine, Logger log);

  const KvTransferConfig& config() const { return *config_; }

  /// Leases the caches of a request that has finished, and says so in its reply's body.
  void offer(std::vector<Request> lookups, const HttpRequest& request, std::optional<size_t> key,
             std::string& reply);
  /// Answers a peer's request for one of those.
  std::unique_ptr<Exchange> hand_over(const HttpRequest& request, std::optional<size_t> key);
  /// Imports what a peer has leased, and blocks for about the timeout at most. It throws only under
  /// a policy of `fail`.
  void fetch(const KvTransferParams& params, const std::vector<Request>& lookups,
             const HttpRequest& request, std::optional<size_t> key);

  /// In Prometheus's text format.
  std::string metrics();

 private:
  enum class Reason { no_peer, unreachable, timeout, missing, rejected, no_room };
  static constexpr std::array kReasons = {"no_peer", "unreachable", "timeout",
                                          "missing", "rejected",    "no_room"};
  class Failure;
  class HandOver;
  struct Errand;

  std::string download(const Errand& errand, size_t prompt, openai::ByteClaim& claim) const;
  void put_in(const Errand& errand, std::string_view cache, const Request& lookup) const;
  int cached_tokens(const Request& lookup) const;

  const std::shared_ptr<const KvTransferConfig> config_;
  Engine& engine_;
  const Logger log_;
  KvLeases leases_;
  openai::ByteBudget buffer_;
  std::mutex exporting_;  ///< So that only one export is made before it counts in the buffer.
  std::atomic<int> fetches_ = 0;
  std::atomic<uint64_t> hits_ = 0;
  std::array<std::atomic<uint64_t>, kReasons.size()> fallbacks_{};
};

}  // namespace lockstep
