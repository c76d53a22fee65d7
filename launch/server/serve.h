#pragma once

#include <lockstep/chat.h>
#include <lockstep/engine.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/logger.h"
#include "launch/server/tls_options.h"

namespace lockstep {

class Api;
class HttpServer;
struct KvTransferConfig;
struct HttpOptions;

struct ServeOptions {
  std::string host = "127.0.0.1";
  uint16_t port = 8000;               ///< 0 takes a free port, and logs it.
  std::vector<std::string> api_keys;  ///< With none, every client is let in.
  std::vector<std::string> allowed_origins;
  ChatParsers parsers;
  int max_connections = 8192;
  uint64_t max_total_body_bytes = uint64_t{1} << 30;
  uint64_t max_total_reply_bytes = uint64_t{1} << 30;
  uint64_t max_stored_response_bytes = uint64_t{256} << 20;
  double idle_seconds = 75;  ///< How long a client may stay silent, or leave a reply unread.
  TlsOptions tls;
  std::optional<double> shutdown_seconds;               ///< The longest drain.
  std::optional<std::string> admin_key;                 ///< Without one, there are no admin routes.
  std::shared_ptr<const KvTransferConfig> kv_transfer;  ///< Null unless it has a role in that.
};

HttpOptions http_options(const ServeOptions& options, const Logger& log);

/// The life of rank 0's server: loading, serving, draining.
class Server {
 public:
  /// Listens at once, so that a bad address shows before the model loads, and `/health` answers
  /// while it does. `model` is its folder or hub name.
  Server(const std::string& model, const ServeOptions& options, Logger log);
  ~Server();

  /// Until `run`.
  const std::string& url() const;

  /// Serves until a signal has come and the open requests are answered or out of time, and then
  /// lets go of the engine. Throws if the engine fails, or a second signal cuts requests off.
  void run(Engine& engine);

 private:
  Logger log_;
  std::optional<double> shutdown_seconds_;
  std::unique_ptr<Api> api_;
  std::unique_ptr<HttpServer> http_;
};

}  // namespace lockstep
