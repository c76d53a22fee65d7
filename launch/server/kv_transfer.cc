#include "launch/server/kv_transfer.h"

#include <algorithm>
#include <charconv>
#include <climits>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <thread>
#include <utility>

#include "core/fields.h"
#include "core/utf8_bytes.h"
#include "launch/load/http_client.h"
#include "launch/openai/dialect.h"

namespace lockstep {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
using openai::Refusal;

constexpr const char* kField = "kv_transfer_params";
/// Each takes a thread and a socket for each peer that it asks.
constexpr int kMostFetches = 256;
/// How soon a client that has gone, or blocks that have come free, are noticed.
constexpr auto kTurn = 50ms;

std::string lease_id(std::string_view request_id, size_t prompt) {
  return fmt::format("{}-{}", request_id, prompt);
}

/// It goes into a URL.
bool is_request_id(std::string_view id) {
  return id.size() == 32 && id.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

}  // namespace

KvTransferParams take_kv_transfer_params(Json& body, const KvTransferConfig* config) {
  const Fields request(body);
  const Fields given = request.section(kField);
  KvTransferParams params{.do_remote_decode = given.flag("do_remote_decode", false),
                          .do_remote_prefill = given.flag("do_remote_prefill", false)};
  if (params.do_remote_decode && !(config && config->produces)) {
    reject_field(kField,
                 "{} has do_remote_decode, but this server prefills for no other; start it with "
                 "--kv-transfer-config and a kv_role of kv_producer",
                 kField);
  }
  if (params.do_remote_prefill && !config) {
    reject_field(kField,
                 "{} has do_remote_prefill, but this server fetches from no other; start it with "
                 "--kv-transfer-config and a kv_role of kv_consumer",
                 kField);
  }
  if (params.do_remote_decode && request.flag("stream", false)) {
    reject_field("stream", "do_remote_decode is answered in a whole reply; leave out stream");
  }
  if (params.do_remote_prefill) {
    const std::string host = utf8::lower_ascii(given.text("remote_host"));
    const int port = given.get<int>("remote_port").value_or(0);
    params.remote_address = host.find(':') == std::string::npos
                                ? fmt::format("{}:{}", host, port)
                                : fmt::format("[{}]:{}", host, port);
    params.remote_request_id = given.text("remote_request_id");
  }
  body.erase(kField);
  return params;
}

class KvTransfer::Failure : public std::runtime_error {
 public:
  Failure(Reason reason, const std::string& message)
      : std::runtime_error(message), reason(reason) {}

  Reason reason;
};

/// One request's fetch.
struct KvTransfer::Errand {
  const KvTransferParams& params;
  std::string api_key;
  std::stop_token client_gone;
  Clock::time_point deadline;

  bool is_over() const { return Clock::now() >= deadline || client_gone.stop_requested(); }
};

class KvTransfer::HandOver final : public Exchange {
 public:
  HandOver(KvTransfer& owner, std::optional<Request> lookup, std::stop_token client_gone)
      : owner_(owner),
        lookup_(std::move(lookup)),
        client_gone_(std::move(client_gone)),
        claim_(&owner.buffer_) {}

  Pace pace() const override { return lookup_ ? Pace::waits : Pace::quick; }

  std::optional<HttpReply> advance() override {
    try {
      if (!lookup_) {
        throw Refusal(404, "cache_not_found",
                      "no cache waits under this name; it has been fetched, or has expired");
      }
      const std::scoped_lock lock(owner_.exporting_);
      if (client_gone_.stop_requested()) throw Error(ErrorCode::unavailable, "the peer has gone");
      std::string cache = owner_.engine_.export_cache(*lookup_);
      claim_.raise_to(cache.size());
      return HttpReply{.content_type = "application/octet-stream", .body = std::move(cache)};
    } catch (const std::exception& error) {
      return http_error(error);
    }
  }

 private:
  KvTransfer& owner_;
  const std::optional<Request> lookup_;
  const std::stop_token client_gone_;
  openai::ByteClaim claim_;
};

KvTransfer::KvTransfer(std::shared_ptr<const KvTransferConfig> config, Engine& engine, Logger log)
    : config_(std::move(config)),
      engine_(engine),
      log_(std::move(log)),
      leases_(Seconds(config_->lease_seconds)),
      buffer_{"caches", "kv_buffer_size", config_->buffer_bytes} {
  if (engine.info().encoder_decoder) {
    reject("--kv-transfer-config does not work with an encoder-decoder; leave it out");
  }
  if (config_->consumes && config_->peers.empty()) {
    log_.warn("--kv-transfer-config names no peers, so this server only prefills for others");
  }
}

// The address is the one by which the proxy came, which is how an operator names a peer too.
void KvTransfer::offer(std::vector<Request> lookups, const HttpRequest& request,
                       std::optional<size_t> key, std::string& reply) {
  const std::string id = openai::new_request_id();
  for (size_t prompt = 0; prompt < lookups.size(); ++prompt) {
    leases_.grant(lease_id(id, prompt), key, std::move(lookups[prompt]));
  }
  const std::string address = address_of(request.host, request.scheme == "https");
  const size_t colon = address.rfind(':');
  std::string host = address.substr(0, colon);
  std::erase_if(host, [](char c) { return c == '[' || c == ']'; });
  int port = 0;
  std::from_chars(address.data() + colon + 1, address.data() + address.size(), port);
  const Json params = {{"do_remote_prefill", true},
                       {"do_remote_decode", false},
                       {"remote_engine_id", config_->engine_id},
                       {"remote_request_id", id},
                       {"remote_block_ids", Json::array()},
                       {"remote_host", host},
                       {"remote_port", port}};
  reply.insert(reply.rfind('}'), fmt::format(R"(,"{}":{})", kField, to_text(params)));
}

std::unique_ptr<Exchange> KvTransfer::hand_over(const HttpRequest& request,
                                                std::optional<size_t> key) {
  return std::make_unique<HandOver>(*this, leases_.take(request.path.substr(kOneCache.size()), key),
                                    request.client_gone);
}

void KvTransfer::fetch(const KvTransferParams& params, const std::vector<Request>& lookups,
                       const HttpRequest& request, std::optional<size_t> key) {
  const Tally tally(fetches_);
  const Errand errand{.params = params,
                      .api_key = key ? config_->api_keys.at(*key) : "",
                      .client_gone = request.client_gone,
                      .deadline = Clock::now() + std::chrono::duration_cast<Clock::duration>(
                                                     Seconds(config_->timeout_seconds))};
  const int block_size = engine_.info().block_size;
  for (size_t prompt = 0; prompt < lookups.size(); ++prompt) {
    const Request& lookup = lookups[prompt];
    const int had = cached_tokens(lookup);
    if (had < 0 || std::ssize(lookup.prompt) - had <= block_size) continue;
    try {
      openai::ByteClaim claim(&buffer_);
      put_in(errand, download(errand, prompt, claim), lookup);
      if (cached_tokens(lookup) <= had) {
        throw Failure(Reason::missing, "the peer has evicted the prompt, or was sent another");
      }
      ++hits_;
    } catch (const Failure& failure) {
      if (request.client_gone.stop_requested()) return;
      ++fallbacks_[static_cast<size_t>(failure.reason)];
      const std::string message = fmt::format("the cache was not fetched: {}", failure.what());
      log_.warn("request {}: {}", request.id, message);
      if (config_->recomputes) return;  // The prompts after it would fare no better.
      throw Refusal(500, "kv_load_failed", message, kField);
    }
  }
}

/// Negative for a request that `submit` will refuse, and in better words.
int KvTransfer::cached_tokens(const Request& lookup) const {
  try {
    return engine_.cached_tokens(lookup.prompt, lookup.cache_salt, lookup.lora.name);
  } catch (const Error&) {
    return -1;
  }
}

// If the request's address is no peer's, all are asked, and only one has the lease.
std::string KvTransfer::download(const Errand& errand, size_t prompt,
                                 openai::ByteClaim& claim) const {
  std::vector<KvTransferConfig::Peer> peers = config_->peers;
  const auto other = [&](const auto& peer) { return peer.address != errand.params.remote_address; };
  if (!std::ranges::all_of(peers, other)) std::erase_if(peers, other);
  if (peers.empty()) throw Failure(Reason::no_peer, "--kv-transfer-config names no peers");
  if (!is_request_id(errand.params.remote_request_id)) {
    throw Failure(Reason::missing, "remote_request_id is not one that a prefill server gave");
  }
  if (fetches_ > kMostFetches) throw Failure(Reason::no_room, "too many fetches are under way");

  std::vector<std::string> bodies(peers.size());
  std::optional<size_t> whole;
  std::optional<Failure> failure;
  bool overflows = false;
  try {
    load::HttpClient client(errand.api_key, Seconds(0), load::HttpClient::Proxy::none);
    for (size_t index = 0; index < peers.size(); ++index) {
      const auto on_data = [&, index](std::string_view bytes) {
        try {
          overflows |= claim.bytes() + bytes.size() > buffer_.limit;
          if (overflows) return;
          claim.raise_to(claim.bytes() + bytes.size());
          bodies[index] += bytes;
        } catch (const std::exception&) {
          overflows = true;
        }
      };
      const auto on_end = [&, index](const load::HttpResult& result) {
        const std::string& url = peers[index].url;
        if (!result.failure.empty()) {
          failure.emplace(Reason::unreachable, fmt::format("{}: {}", url, result.failure));
        } else if (result.status == 200) {
          whole = index;
        } else if (result.status != 404 || !failure) {
          failure.emplace(result.status == 404 ? Reason::missing : Reason::rejected,
                          fmt::format("{} answered {}", url, result.status));
        }
      };
      client.start({.url = fmt::format("{}{}{}", peers[index].url, kOneCache,
                                       lease_id(errand.params.remote_request_id, prompt)),
                    .on_data = on_data,
                    .on_end = on_end});
    }
    while (client.active() > 0 && !whole && !overflows) {
      if (errand.is_over()) throw Failure(Reason::timeout, "it took longer than transfer_timeout");
      client.poll(kTurn);
    }
  } catch (const Error& error) {
    throw Failure(Reason::unreachable, error.what());
  }
  if (overflows) throw Failure(Reason::no_room, "the caches under way exceed kv_buffer_size");
  if (!whole) throw Failure(*failure);
  return std::move(bodies[*whole]);
}

// While running requests hold the blocks, the prompt could not start either.
void KvTransfer::put_in(const Errand& errand, std::string_view cache, const Request& lookup) const {
  for (int used_before = INT_MAX;; std::this_thread::sleep_for(kTurn)) {
    const int used = engine_.stats().used_blocks;
    try {
      if (used < std::exchange(used_before, used)) {
        engine_.import_cache(cache, lookup);
        return;
      }
    } catch (const Error& error) {
      if (error.code() != ErrorCode::overloaded) throw Failure(Reason::rejected, error.what());
    }
    if (errand.is_over()) throw Failure(Reason::no_room, "running requests hold all the blocks");
  }
}

std::string KvTransfer::metrics() {
  std::string page;
  const auto family = [&](std::string_view own, std::string_view type, std::string_view help) {
    const std::string name = fmt::format("{}kv_transfer_{}", config_->metrics_prefix, own);
    page += fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", name, help, type);
    return [&page, name](uint64_t value, std::string_view labels = {}) {
      page += fmt::format("{}{{engine=\"0\"{}}} {}\n", name, labels, value);
    };
  };
  family("hits_total", "counter", "Prompts whose cache came from a peer.")(hits_);
  const auto fallbacks =
      family("fallbacks_total", "counter", "Requests whose cache could not be fetched, by reason.");
  for (size_t reason = 0; reason < kReasons.size(); ++reason) {
    fallbacks(fallbacks_[reason], fmt::format(R"(,reason="{}")", kReasons[reason]));
  }
  const KvLeases::Figures leases = leases_.figures();
  family("leases", "gauge", "Prompts whose cache waits to be fetched.")(leases.open);
  family("expired_total", "counter", "Leases that ended before a fetch.")(leases.expired);
  return page;
}

}  // namespace lockstep
