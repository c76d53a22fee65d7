#include "launch/server/api.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <ctime>
#include <nlohmann/json.hpp>
#include <tuple>

#include "launch/dialects/messages.h"
#include "launch/dialects/responses.h"
#include "launch/dialects/routes.h"
#include "launch/openai/call.h"
#include "launch/openai/queries.h"
#include "launch/openai/request.h"
#include "launch/server/admin.h"
#include "launch/server/exchanges.h"
#include "launch/server/kv_transfer.h"
#include "launch/server/relay.h"
#include "launch/server/relay_wire.h"

namespace lockstep {
namespace {

using openai::Refusal;

struct Endpoint {
  std::string_view method;
  std::string_view path;
  /// For whoever watches the server: it needs no key, and answers however crowded the server is.
  bool probe = false;

  bool takes(std::string_view given) const {
    return path.ends_with('/') ? given.starts_with(path) : given == path;
  }
};

constexpr std::string_view kCountTokens = "/v1/messages/count_tokens";

constexpr auto kEndpoints = std::to_array<Endpoint>({
    {"POST", "/v1/completions"}, {"POST", "/v1/chat/completions"},
    {"POST", "/v1/responses"},   {"GET", kOneResponse},
    {"DELETE", kOneResponse},    {"POST", "/v1/messages"},
    {"POST", kCountTokens},      {"POST", "/tokenize"},
    {"POST", "/detokenize"},     {"GET", "/v1/models"},
    {"GET", kOneModel},          {"GET", "/tokenizer_info"},
    {"GET", "/version"},         {"GET", "/health", true},
    {"GET", "/ping", true},      {"POST", "/ping", true},  // As SageMaker may.
    {"GET", "/load", true},      {"GET", "/metrics", true},
    {"GET", "/dashboard", true}, {"POST", relay::kPath},
    {"GET", relay::kPath, true}, {"GET", "/server_info"},
    {"GET", "/get_load", true},  {"GET", kOneCache},
});

const Endpoint& endpoint_of(const HttpRequest& request) {
  const Endpoint* found = nullptr;
  for (const Endpoint& each : kEndpoints) {
    if (each.takes(request.path) && (!found || each.method == request.method)) found = &each;
  }
  if (!found) {
    throw Refusal(404, "unknown_route", fmt::format("there is no route {:.200}", request.path));
  }
  return *found;
}

std::string methods_of(std::string_view path) {
  if (const auto action = admin::action_at(path)) return admin::only_asks(*action) ? "GET" : "POST";
  std::string methods;
  for (const Endpoint& each : kEndpoints) {
    if (each.takes(path)) methods.append(methods.empty() ? "" : ", ").append(each.method);
  }
  return methods;
}

void check_method(const HttpRequest& request, const Endpoint& endpoint) {
  if (request.method == endpoint.method) return;
  throw Refusal(405, "method_not_allowed",
                fmt::format("{} takes {}, not {:.20}", endpoint.path, methods_of(request.path),
                            request.method));
}

/// Undoes the percent-encoding of a path.
std::string unescaped(std::string_view text) {
  std::string result;
  for (size_t at = 0; at < text.size(); ++at) {
    unsigned char byte = text[at];
    if (byte == '%' && at + 2 < text.size()) {
      const char* end = &text[at] + 3;
      unsigned char code = 0;
      if (std::from_chars(&text[at + 1], end, code, 16).ptr == end) {
        byte = code;
        at += 2;
      }
    }
    result += static_cast<char>(byte);
  }
  return result;
}

/// What SGLang's router balances by.
std::string sglang_load(Engine& engine) {
  const EngineStats stats = engine.stats();
  const uint64_t held = static_cast<uint64_t>(stats.used_blocks) * engine.info().block_size;
  return fmt::format(R"([{{"dp_rank":0,"num_reqs":{},"num_waiting_reqs":{},"num_tokens":{}}}])",
                     stats.running + stats.waiting, stats.waiting, held + stats.waiting_tokens);
}

/// Where SGLang's router learns the model's name. Given a `model_path`, it would fetch a tokenizer.
std::string sglang_server_info(const ModelInfo& info) {
  return to_text({{"served_model_name", info.name}, {"version", LOCKSTEP_VERSION}});
}

}  // namespace

Api::Api(ApiOptions options)
    : GuardedService(options.access, options.log),
      options_(std::move(options)),
      replies_{"replies", "--max-total-reply-bytes", options_.max_total_reply_bytes},
      responses_(options_.max_stored_response_bytes),
      started_(std::time(nullptr)),
      instance_(openai::new_request_id()) {}

void Api::attach(Engine& engine) {
  model_ = openai::model_of(engine, options_.parsers);
  if (options_.kv_transfer) {
    transfer_ = std::make_shared<KvTransfer>(options_.kv_transfer, engine, options_.log);
  }
  engine_ = &engine;
}

std::optional<HttpReply> GuardedService::screen(const HttpRequest& request) {
  try {
    access_.check_origin(request);
    if (request.method == "OPTIONS" && !common_headers(request).empty()) return HttpReply{};
    admit(request);
    return std::nullopt;
  } catch (const Error& error) {
    HttpReply reply = http_error(error, request.path);
    if (reply.status == 405) {
      reply.headers = fmt::format("Allow: {}\r\n", methods_of(request.path));
    }
    log_reply(request, reply);
    return reply;
  }
}

std::string GuardedService::common_headers(const HttpRequest& request) const {
  const std::string headers = access_.cors_headers(request);
  // Anthropic's clients look for the id under this name.
  const bool names_id = request.method == "POST" && dialects::is_anthropics(request.path);
  return names_id ? fmt::format("{}Request-Id: {}\r\n", headers, request.id) : headers;
}

void GuardedService::log_reply(const HttpRequest& request, const HttpReply& reply) const {
  log_.info("request {}: {:.200} {} {}", request.id, request.path, reply.status, reply.reason);
}

void GuardedService::admit(const HttpRequest& request) const {
  if (admin::action_at(request.path)) {
    if (!access_.has_admin_key()) {
      throw Refusal(404, "unknown_route",
                    fmt::format("there is no route {} without --admin-key", request.path));
    }
    check_method(request, {methods_of(request.path), request.path});
    access_.check_admin_key(request);
    return check_accepting();
  }
  const Endpoint& endpoint = endpoint_of(request);
  check_method(request, endpoint);
  if (endpoint.probe) return;
  access_.check_key(request);
  if (request.over_connection_limit) {
    throw Refusal(503, "too_many_connections",
                  "the server has as many connections as --max-connections allows; try again");
  }
  // Probes ask for the models, to learn whether to send work.
  if (request.method == "POST" || request.path.starts_with("/v1/models")) check_accepting();
}

std::optional<size_t> GuardedService::key_of(const HttpRequest& request) const {
  return endpoint_of(request).probe ? std::nullopt : access_.check_key(request);
}

void Api::check_accepting() const {
  std::ignore = engine();
  if (draining_) throw Refusal(503, "draining", "the server is draining, and will then stop");
}

Engine& Api::engine() const {
  Engine* engine = engine_;
  if (!engine) throw Refusal(503, "loading", "the model is still loading; try again soon");
  return *engine;
}

const openai::Model& Api::model() const {
  std::ignore = engine();
  return model_;
}

dialects::Shelf Api::shelf_of(const HttpRequest& request) const {
  return {&responses_, key_of(request)};
}

bool Api::take_instance(HttpRequest& request) const {
  const size_t start = request.query.rfind(relay::kInstance);
  if (start == std::string::npos) return false;
  if (request.query.substr(start + relay::kInstance.size()) != instance_)
    throw Refusal(503, "unavailable", "this replica has restarted since its front last checked it");
  request.query.resize(start);
  return true;
}

HttpReply Api::administer(HttpRequest request) const {
  HttpReply reply;
  try {
    const bool for_front = take_instance(request);
    admin::Outcome outcome = admin::run(engine(), admin::parse(request));
    reply = std::move(outcome.reply);
    if (for_front) reply.body = fmt::format("{}\n{}", outcome.version, reply.body);
    if (request.method == "GET") return reply;
  } catch (const std::exception& error) {
    reply = http_error(error);
  }
  log_reply(request, reply);
  return reply;
}

std::unique_ptr<Exchange> Api::open(HttpRequest request, std::function<void()> wake) {
  if (admin::action_at(request.path)) {
    return simple_exchange(Pace::waits,
                           [this, request = std::move(request)] { return administer(request); });
  }
  const bool relayed = request.path == relay::kPath && request.method == "POST";
  if (relayed) take_instance(request);
  if (const auto dialect = dialects::dialect_at(request.path, shelf_of(request));
      dialect || relayed) {
    openai::CallOptions call{.dialect = dialect.value_or(openai::Dialect()),
                             .request_id = request.id,
                             .allow_stream = true,
                             .on_ready = std::move(wake),
                             .key = key_of(request),
                             .replies = &replies_,
                             .abandoned = request.client_gone};
    auto exchange = call_exchange(engine(), model(), std::move(request), std::move(call),
                                  options_.log, transfer_.get());
    exchange->tally.emplace(load_);
    return exchange;
  }
  if (request.path.starts_with(kOneCache) && engine_ && transfer_) {
    return transfer_->hand_over(request, key_of(request));
  }
  // Probes never queue behind the workers.
  const Pace pace = endpoint_of(request).probe ? Pace::quick : pace_for(request.body.size());
  return simple_exchange(pace, [this, request = std::move(request)] {
    try {
      return answer(request);
    } catch (const std::exception& error) {
      HttpReply reply = http_error(error, request.path);
      if (!endpoint_of(request).probe) log_reply(request, reply);
      return reply;
    }
  });
}

HttpReply Api::answer(const HttpRequest& request) const {
  const std::string& path = request.path;
  if (path == "/health" || path == "/ping") return health();
  if (path == relay::kPath) {
    std::ignore = health();
    return {.content_type = "text/plain", .body = relay::identity_of(model()) + "\n" + instance_};
  }
  if (path == "/load") return {.body = fmt::format(R"({{"server_load":{}}})", load_.load())};
  if (path == "/get_load") return {.body = sglang_load(engine())};
  if (path == "/server_info") return {.body = sglang_server_info(model().info)};
  if (path == "/metrics") {
    HttpReply reply = metrics_reply(engine());
    if (transfer_) reply.body += transfer_->metrics();
    return reply;
  }
  if (path.starts_with(kOneCache)) {
    throw Refusal(404, "cache_not_found", "no cache waits here without --kv-transfer-config");
  }
  if (path == "/dashboard") return dashboard_reply();
  if (path == "/tokenize") return {.body = openai::tokenize(model(), request.body)};
  if (path == "/detokenize") return {.body = openai::detokenize(model(), request.body)};
  if (path == kCountTokens) return {.body = dialects::count_tokens(model(), request.body)};
  if (path.starts_with(kOneResponse)) {
    const auto act = request.method == "GET" ? dialects::get_response : dialects::delete_response;
    return {.body = act(shelf_of(request), path.substr(kOneResponse.size()))};
  }
  if (path == "/tokenizer_info") return {.body = openai::tokenizer_info(model())};
  if (path == "/version") return {.body = R"({"version":")" LOCKSTEP_VERSION R"("})"};
  const auto entry = [this](const std::string& name, const std::optional<LoraInfo>& lora = {}) {
    return openai::describe_model(model(), name, options_.model, started_, lora);
  };
  if (path.size() <= kOneModel.size()) {
    std::string entries = entry(model().info.name);
    for (const std::string& alias : model().info.aliases) entries += "," + entry(alias);
    for (const LoraInfo& lora : model().loras()) entries += "," + entry(lora.name, lora);
    return {.body = R"({"object":"list","data":[)" + entries + "]}"};
  }
  const std::string name = unescaped(std::string_view(path).substr(kOneModel.size()));
  const Json wanted = {{"model", name}};
  return {.body = entry(name, openai::check_model(model(), Fields(wanted)))};
}

HttpReply Api::health() const {
  const EngineStats stats = engine().stats();
  if (!stats.failure.empty()) {
    const bool stalled = stats.failure.find("--step-timeout") != std::string::npos;
    throw Refusal(503, stalled ? "stalled" : "failed", stats.failure);
  }
  check_accepting();
  return {.body = R"({"status":"ok"})"};
}

}  // namespace lockstep
