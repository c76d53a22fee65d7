#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "core/logger.h"
#include "launch/server/http.h"
#include "launch/server/tls_options.h"

namespace lockstep {

struct HttpOptions {
  std::string host;
  uint16_t port = 0;
  int max_connections = 0;  ///< Lowered if the process may not open that many files.
  double idle_seconds = 0;
  uint64_t max_total_body_bytes = 0;
  int workers = 1;       ///< Threads for `Pace::slow`,
  int bulk_workers = 1;  ///< and for `Pace::bulk`.
  Logger log;
  TlsOptions tls;
  int files_per_connection = 1;
};

/// HTTP/1.1 with keep-alive and streamed replies. One thread serves all the sockets.
class HttpServer {
 public:
  /// Starts to serve, or throws if it cannot listen. The service must outlive the server.
  HttpServer(HttpService& service, const HttpOptions& options);
  /// Closes every connection, and destroys their exchanges.
  ~HttpServer();
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;

  /// "http://host:port" or "https://...", with the port that was really bound.
  const std::string& url() const;
  /// Requests that the service has seen, and whose replies are not all sent.
  int open_requests() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace lockstep
