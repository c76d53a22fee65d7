#include "launch/server/serve.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <climits>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <span>
#include <utility>

#include "core/fields.h"
#include "launch/cli/commands.h"
#include "launch/front/children.h"
#include "launch/server/kv_transfer_config.h"
#include "launch/server/stop_signals.h"

namespace lockstep::cli {
namespace {

constexpr int kMostReplicas = 1024;

void settle_keys(ServeOptions& options) {
  if (options.api_keys.empty()) {
    for (const char* name : {"LOCKSTEP_API_KEY", "VLLM_API_KEY"}) {
      if (const char* key = std::getenv(name); key && *key) options.api_keys.emplace_back(key);
    }
  }
  for (const std::string& key : options.api_keys) {
    if (key.empty()) reject("--api-key is empty; give a key, or leave the flag out");
  }
  if (const char* key = std::getenv("LOCKSTEP_ADMIN_KEY"); key && *key && !options.admin_key)
    options.admin_key = key;
  if (options.admin_key == "") reject("--admin-key is empty; give a key, or leave the flag out");
  if (std::ranges::count(options.api_keys, options.admin_key) > 0)
    reject("--admin-key is also an --api-key; give it a key that no client has");
}

void settle_kv_transfer(ServeOptions& options, EngineOptions& engine, int replicas) {
  if (!options.kv_transfer) return;
  KvTransferConfig config = *std::exchange(options.kv_transfer, nullptr);
  if (config.offloading_size > 0) {
    if (engine.kv_offloading_size == 0) engine.kv_offloading_size = config.offloading_size;
    return;
  }
  if (replicas > 1) {
    reject(
        "--kv-transfer-config does not work behind --data-parallel-size; start each replica as a "
        "server of its own, and name them all to the router");
  }
  if (!engine.enable_prefix_caching) {
    reject(
        "--kv-transfer-config works by way of the prefix cache; leave out "
        "--no-enable-prefix-caching");
  }
  if (engine.enable_return_routed_experts) {
    reject(
        "--kv-transfer-config moves no routed experts; leave out it or "
        "--enable-return-routed-experts");
  }
  config.api_keys = options.api_keys;
  config.metrics_prefix = engine.metrics_prefix;
  options.kv_transfer = std::make_shared<const KvTransferConfig>(std::move(config));
}

/// The `--device` of one replica. A list of GPUs is dealt out.
std::string device_of(int replica, int replicas, const EngineOptions& engine) {
  const size_t colon = engine.device.find(':');
  if (colon == std::string::npos) return engine.device;
  std::vector<std::string> gpus(1);
  for (const char c : engine.device.substr(colon + 1)) {
    if (c == ',') {
      gpus.emplace_back();
    } else {
      gpus.back() += c;
    }
  }
  const size_t each = size_t{1} * std::max(engine.tensor_parallel_size, 1) *
                      std::max(engine.pipeline_parallel_size, 1);
  if (gpus.size() < each * replicas) {
    reject("--device names {} GPU(s), but {} replicas of {} rank(s) need {}; name more",
           gpus.size(), replicas, each, each * replicas);
  }
  return fmt::format("{}{}", engine.device.substr(0, colon + 1),
                     fmt::join(std::span(gpus).subspan(each * replica, each), ","));
}

/// It is reached only through its front, which has seen to access and logs the requests.
void serve_as_replica(Session& session, EngineOptions engine, ServeOptions options,
                      const front::Seat& seat) {
  session.console().set_label(fmt::format("replica {}", seat.index));
  options.host = "127.0.0.1";
  options.port = 0;
  options.tls = {};
  options.api_keys = {seat.key};
  if (!engine.kv_events_config.empty()) {
    Json events = Fields::parse(engine.kv_events_config, "--kv-events-config").json();
    events["data_parallel_rank"] = seat.index;
    engine.kv_events_config = to_text(events);
  }
  // The front's own limit holds. Its idle connections must not count against a request.
  options.max_connections += std::min(64, INT_MAX - options.max_connections);
  const Logger log([sink = session.log_sink()](LogLevel level, std::string_view message) {
    sink(level == LogLevel::info ? LogLevel::debug : level, message);
  });
  std::optional<Server> server;
  const auto listen = [&] {
    front::Seat::report(server.emplace(engine.model, options, log).url());
  };
  session.run(engine, {.prepare = listen,
                       .work = [&](Engine& loaded) { server->run(loaded); },
                       .bounded_queue = true});
}

void run_front(Session& session, const EngineOptions& engine, const ServeOptions& options,
               front::FrontOptions front) {
  const auto fits = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == ':'; };
  const std::string& prefix = engine.metrics_prefix;
  if (!std::ranges::all_of(prefix, fits) || prefix.find_first_of("0123456789") == 0) {
    reject("--metrics-prefix is '{}', but must be letters, digits, _ and :, with no digit first",
           prefix);
  }
  front.metrics_prefix = prefix;
  front.seed = engine.seed;
  if (engine.step_timeout > 0) front.hung_seconds = engine.step_timeout;
  front::run_front(options, front, session.log());
}

/// Without a closing slash or `/v1`.
std::string checked_url(std::string url) {
  if (url.ends_with('/')) url.pop_back();
  if (url.ends_with("/v1")) url.resize(url.size() - 3);
  const bool plain = url.starts_with("http://") && url.size() > 7;
  const bool secure = url.starts_with("https://") && url.size() > 8;
  if ((!plain && !secure) || url.find_first_of(" ,?#@\t\r\n") != std::string::npos) {
    reject("--worker-urls has '{}'; give each URL as a word of its own, such as http://node1:8000",
           url);
  }
  return url;
}

}  // namespace

void serve(Session& session, EngineOptions engine, ServeOptions options,
           front::FrontOptions front) {
  settle_keys(options);
  settle_kv_transfer(options, engine, front.replicas);
  session.console().stamp_times();
  if (front.replicas > 1) {
    if (front.replicas > kMostReplicas) {
      reject("--data-parallel-size is {}, but the limit is {}", front.replicas, kMostReplicas);
    }
    if (session.processes() > 1) {
      reject(
          "--data-parallel-size starts its own processes, so it cannot run under a launcher; use "
          "-tp for each replica's ranks, or start a job for each behind `lockstep route`");
    }
    const std::optional<front::Seat> seat = front::Seat::read();
    engine.device = device_of(seat ? seat->index : 0, front.replicas, engine);
    if (seat) return serve_as_replica(session, engine, std::move(options), *seat);
    return run_front(session, engine, options, std::move(front));
  }
  // A signal that reaches every node must leave node 0 its ranks while it drains.
  if (!session.leads()) session.heads_other_node() ? catch_stop_signals() : ignore_stop_signals();
  std::optional<Server> server;
  session.run(engine, {.prepare = [&] { server.emplace(engine.model, options, session.log()); },
                       .work = [&](Engine& loaded) { server->run(loaded); },
                       .bounded_queue = true});
}

void route(Session& session, const EngineOptions& engine, ServeOptions options,
           front::FrontOptions front) {
  if (session.processes() > 1) reject("`lockstep route` is one process; start it with no launcher");
  settle_keys(options);
  std::set<std::string> seen;
  for (std::string& url : front.worker_urls) {
    url = checked_url(std::move(url));
    if (!seen.insert(url).second) reject("--worker-urls has {} twice; give it once", url);
  }
  session.console().stamp_times();
  run_front(session, engine, options, std::move(front));
}

}  // namespace lockstep::cli
