#include "launch/server/api.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <ctime>
#include <tuple>

#include "launch/openai/call.h"
#include "launch/openai/queries.h"
#include "launch/server/exchanges.h"

namespace lockstep {
namespace {

using openai::Refusal;

struct Endpoint {
  std::string_view method;
  std::string_view path;
  /// For whoever watches the server: it needs no key, and answers however crowded the server is.
  bool probe = false;
};

constexpr auto kEndpoints = std::to_array<Endpoint>({
    {"POST", "/v1/completions"},
    {"POST", "/v1/chat/completions"},
    {"POST", "/tokenize"},
    {"POST", "/detokenize"},
    {"GET", "/v1/models"},
    {"GET", "/tokenizer_info"},
    {"GET", "/version"},
    {"GET", "/health", true},
    {"GET", "/metrics", true},
    {"GET", "/dashboard", true},
});

const Endpoint& endpoint_of(const HttpRequest& request) {
  const auto* found = std::ranges::find(kEndpoints, request.path, &Endpoint::path);
  if (found == kEndpoints.end()) {
    throw Refusal(404, "unknown_route", fmt::format("there is no route {:.200}", request.path));
  }
  return *found;
}

/// Takes as long wherever the first difference is, so that timing tells nothing of the key.
bool matches(std::string_view given, std::string_view key) {
  unsigned difference = given.size() != key.size();
  for (size_t i = 0; i < given.size() && !key.empty(); ++i) {
    difference |= static_cast<unsigned char>(given[i] ^ key[i % key.size()]);
  }
  return difference == 0;
}

std::string_view bearer_token(std::string_view authorization) {
  constexpr std::string_view kScheme = "bearer ";
  const auto lower = [](unsigned char c) { return std::tolower(c); };
  const bool is_bearer =
      std::ranges::equal(authorization.substr(0, kScheme.size()), kScheme, {}, lower);
  return is_bearer ? authorization.substr(kScheme.size()) : std::string_view();
}

}  // namespace

Api::Api(ApiOptions options) : options_(std::move(options)), started_(std::time(nullptr)) {}

void Api::attach(Engine& engine) {
  model_ = openai::model_of(engine, options_.parsers);
  engine_ = &engine;
}

std::optional<HttpReply> Api::screen(const HttpRequest& request) {
  try {
    admit(request);
    return std::nullopt;
  } catch (const Error& error) {
    HttpReply reply = http_error(error);
    if (reply.status == 405) {
      reply.headers = fmt::format("Allow: {}\r\n", endpoint_of(request).method);
    }
    options_.log.info("request {}: {:.200} {}", request.id, request.path, reply.status);
    return reply;
  }
}

void Api::admit(const HttpRequest& request) const {
  const Endpoint& endpoint = endpoint_of(request);
  if (request.method != endpoint.method) {
    throw Refusal(
        405, "method_not_allowed",
        fmt::format("{} takes {}, not {:.20}", endpoint.path, endpoint.method, request.method));
  }
  if (endpoint.probe) return;
  check_key(request.authorization);
  if (request.over_connection_limit) {
    throw Refusal(503, "too_many_connections",
                  "the server has as many connections as --max-connections allows; try again");
  }
  if (request.method == "POST") check_accepting();
}

void Api::check_key(std::string_view authorization) const {
  const std::string_view given = bearer_token(authorization);
  bool known = options_.api_keys.empty();
  for (const std::string& key : options_.api_keys) known |= matches(given, key);
  if (known) return;
  throw Refusal(401, "invalid_api_key",
                fmt::format("the API key is {}; send it as `Authorization: Bearer KEY`",
                            given.empty() ? "missing" : "wrong"));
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

std::unique_ptr<Exchange> Api::open(HttpRequest request, std::function<void()> wake) {
  if (openai::route_of(request.path)) {
    return call_exchange(engine(), model(), std::move(request), std::move(wake), options_.log);
  }
  // Probes never queue behind the workers.
  const Pace pace = endpoint_of(request).probe ? Pace::quick : Pace::slow;
  return simple_exchange(pace, [this, request = std::move(request)] { return answer(request); });
}

HttpReply Api::answer(const HttpRequest& request) const {
  const std::string& path = request.path;
  if (path == "/health") return health();
  if (path == "/metrics") return metrics_reply(engine());
  if (path == "/dashboard") return dashboard_reply();
  if (path == "/tokenize") return {.body = openai::tokenize(model(), request.body)};
  if (path == "/detokenize") return {.body = openai::detokenize(model(), request.body)};
  if (path == "/tokenizer_info") return {.body = openai::tokenizer_info(model())};
  if (path == "/version") return {.body = R"({"version":")" LOCKSTEP_VERSION R"("})"};
  const std::string entry = openai::describe_model(model(), options_.model, started_);
  return {.body = R"({"object":"list","data":[)" + entry + "]}"};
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
