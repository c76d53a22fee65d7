#include "launch/server/serve.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <thread>

#include "core/fail.h"
#include "launch/server/api.h"
#include "launch/server/http_server.h"
#include "launch/server/stop_signals.h"

namespace lockstep {
namespace {

using namespace std::chrono_literals;

template <typename Condition>
void wait_until(Condition done) {
  while (!done()) std::this_thread::sleep_for(50ms);
}

}  // namespace

HttpOptions http_options(const ServeOptions& options, const Logger& log) {
  const auto cores = static_cast<int>(std::thread::hardware_concurrency());
  return {.host = options.host,
          .port = options.port,
          .max_connections = options.max_connections,
          .idle_seconds = options.idle_seconds,
          .max_total_body_bytes = options.max_total_body_bytes,
          .workers = std::clamp(cores / 2, 4, 16),
          .bulk_workers = std::clamp(cores / 8, 1, 4),
          .log = log,
          .tls = options.tls};
}

Server::Server(const std::string& model, const ServeOptions& options, Logger log)
    : log_(std::move(log)),
      shutdown_seconds_(options.shutdown_seconds),
      api_(std::make_unique<Api>(
          ApiOptions{.model = model,
                     .parsers = options.parsers,
                     .access = Access(options.api_keys, options.allowed_origins, options.admin_key),
                     .max_total_reply_bytes = options.max_total_reply_bytes,
                     .max_stored_response_bytes = options.max_stored_response_bytes,
                     .log = log_,
                     .kv_transfer = options.kv_transfer})),
      http_(std::make_unique<HttpServer>(*api_, http_options(options, log_))) {
  log_.info("listening on {}, and loading the model", http_->url());
}

Server::~Server() = default;

const std::string& Server::url() const { return http_->url(); }

void Server::run(Engine& engine) {
  // Its requests use the engine, so it must end here, however this function does.
  const std::unique_ptr<HttpServer> http = std::move(http_);
  const auto failed = [&] { return !engine.stats().failure.empty(); };
  const auto answered = [&] { return http->open_requests() == 0; };

  catch_stop_signals();
  api_->attach(engine);
  log_.info("serving {:?} at {}", engine.info().name, http->url());
  wait_until([&] { return failed() || stop_signals_caught() > 0; });

  api_->drain();
  if (!failed()) {
    log_.info("draining {} open requests; signal again to stop at once", http->open_requests());
  }
  const auto overdue = [this, start = std::chrono::steady_clock::now()] {
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    return shutdown_seconds_ && elapsed.count() >= *shutdown_seconds_;
  };
  wait_until([&] {
    // Nobody can resume, wake or update it now, so the open requests would wait for ever.
    if (const EngineStats stats = engine.stats(); !answered() && stats.failure.empty()) {
      if (stats.sleeping || stats.lacks_weights) {
        engine.pause(PauseMode::abort);
      } else if (stats.paused) {
        engine.resume();
      }
    }
    return failed() || answered() || overdue() || stop_signals_caught() > 1;
  });

  if (failed()) {
    // The open requests have their errors, and need only a moment to be sent them. In that
    // moment `/health` gives the cause.
    const auto deadline = std::chrono::steady_clock::now() + 2s;
    std::this_thread::sleep_for(1s);
    wait_until([&] { return answered() || std::chrono::steady_clock::now() > deadline; });
    fail("{}", engine.stats().failure);
  }
  if (stop_signals_caught() > 1 && !answered()) {
    fail("stopped by a second signal, with {} requests open", http->open_requests());
  }
  if (overdue() && !answered()) {
    log_.warn("--shutdown-timeout has passed, and cuts {} requests off", http->open_requests());
  }
}

}  // namespace lockstep
