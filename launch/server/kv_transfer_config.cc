#include "launch/server/kv_transfer_config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <initializer_list>

#include "core/fields.h"
#include "core/utf8_bytes.h"
#include "launch/openai/dialect.h"

namespace lockstep {
namespace {

using Names = std::initializer_list<std::string_view>;

constexpr double kGiB = 1 << 30;
constexpr double kLongestSeconds = 1e6;

bool is_among(std::string_view name, Names names) { return std::ranges::count(names, name) > 0; }

/// What is `ignored` only tunes vLLM's own transports.
void check_keys(const Fields& object, Names read, Names ignored) {
  for (const std::string& key : object.keys()) {
    if (is_among(key, read) || is_among(key, ignored)) continue;
    object.refuse(key, fmt::format("leave it out, or use one of {}",
                                   fmt::join(read.begin(), read.end(), ", ")));
  }
}

double read_seconds(const Fields& extra, std::string_view key, double fallback) {
  return std::min(extra.positive(key, fallback), kLongestSeconds);
}

KvTransferConfig::Peer read_peer(const Fields& given) {
  std::string url = given.as_text();
  if (url.ends_with('/')) url.pop_back();
  if (url.ends_with("/v1")) url.resize(url.size() - 3);
  const bool secure = url.starts_with("https://");
  const size_t start = secure ? 8 : 7;
  if ((!secure && !url.starts_with("http://")) || url.size() == start ||
      url.find_first_of(" ,?#@*\t\r\n") != std::string::npos) {
    given.must_be("a server's URL, such as http://node1:8000");
  }
  std::string address = address_of(url.substr(start, url.find('/', start) - start), secure);
  return {std::move(url), std::move(address)};
}

}  // namespace

std::string address_of(std::string_view authority, bool secure) {
  const bool has_port = authority.find(':') != std::string_view::npos && !authority.ends_with(']');
  return utf8::lower_ascii(authority) + (has_port ? "" : secure ? ":443" : ":80");
}

KvTransferConfig parse_kv_transfer_config(std::string_view json) {
  const Fields given = Fields::parse(json, "--kv-transfer-config");
  check_keys(given,
             {"kv_connector", "kv_role", "engine_id", "kv_buffer_size", "kv_load_failure_policy",
              "kv_connector_extra_config"},
             {"kv_buffer_device", "kv_rank", "kv_parallel_size", "kv_ip", "kv_port",
              "enable_permute_local_kv", "enable_kv_checksum"});
  const Fields extra = given.section("kv_connector_extra_config");
  const std::string connector = given.text("kv_connector", "NixlConnector");
  if (is_among(connector, {"OffloadingConnector", "SimpleCPUOffloadConnector"})) {
    check_keys(extra, {"cpu_bytes_to_use"}, {"block_size", "eviction_policy", "lazy_offload"});
    return {.offloading_size = extra.positive("cpu_bytes_to_use") / kGiB};
  }
  if (!is_among(connector, {"NixlConnector", "NixlPullConnector"})) {
    given.refuse("kv_connector",
                 "use NixlConnector to split prefill and decode, or --kv-offloading-size");
  }
  check_keys(extra, {"peers", "transfer_timeout", "kv_lease_duration"},
             {"backends", "num_threads", "ucx_backend_params", "enforce_handshake_compat",
              "enable_cross_layers_blocks", "engine_ttl"});

  const std::string role = given.text("kv_role");
  if (!is_among(role, {"kv_producer", "kv_consumer", "kv_both"})) {
    given.refuse("kv_role", "use kv_producer to prefill, kv_consumer to decode, or kv_both");
  }
  const std::string policy = given.text("kv_load_failure_policy", "recompute");
  if (!is_among(policy, {"recompute", "fail"})) {
    given.refuse("kv_load_failure_policy", "use recompute or fail");
  }
  KvTransferConfig config{.produces = role != "kv_consumer",
                          .consumes = role != "kv_producer",
                          .engine_id = given.text("engine_id", openai::new_request_id()),
                          .recomputes = policy == "recompute"};
  config.lease_seconds = read_seconds(extra, "kv_lease_duration", config.lease_seconds);
  config.timeout_seconds = read_seconds(extra, "transfer_timeout", config.timeout_seconds);
  config.buffer_bytes = static_cast<uint64_t>(
      std::min(given.positive("kv_buffer_size", static_cast<double>(config.buffer_bytes)), 1e18));
  for (const Fields& peer : extra["peers"].items("a list of URLs")) {
    config.peers.push_back(read_peer(peer));
  }
  if (!config.produces && config.peers.empty()) {
    reject(
        "--kv-transfer-config names no peers, and a kv_consumer fetches from no other server; add "
        R"("kv_connector_extra_config": {{"peers": ["http://HOST:PORT"]}})");
  }
  if (!config.consumes) config.peers.clear();
  return config;
}

}  // namespace lockstep
