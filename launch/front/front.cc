#include "launch/front/front.h"

#include <fmt/core.h>

#include <chrono>
#include <random>
#include <utility>

#include "core/fail.h"
#include "launch/dialects/responses.h"
#include "launch/dialects/routes.h"
#include "launch/front/admin_relay.h"
#include "launch/front/children.h"
#include "launch/front/dispatcher.h"
#include "launch/server/api.h"
#include "launch/server/exchanges.h"
#include "launch/server/http_server.h"
#include "launch/server/relay_wire.h"
#include "launch/server/stop_signals.h"

namespace lockstep::front {
namespace {

using namespace std::chrono_literals;
using openai::Refusal;

constexpr Seconds kTurn = 20ms;

/// The reply to a request that a replica answers.
class PassageExchange final : public Exchange {
 public:
  using Maker = std::function<std::shared_ptr<Passage>()>;

  PassageExchange(Dispatcher& dispatcher, Pace pace, Maker make,
                  std::function<HttpReply(const std::exception&)> refuse)
      : dispatcher_(dispatcher), pace_(pace), make_(std::move(make)), refuse_(std::move(refuse)) {}

  ~PassageExchange() override {
    if (!passage_) return;
    passage_->outbox().close();
    dispatcher_.forget(number_);
  }

  bool ready() const override { return !passage_ || passage_->outbox().ready(); }
  Pace pace() const override { return passage_ ? Pace::quick : pace_; }

  std::optional<HttpReply> advance() override {
    if (passage_) {
      std::optional<HttpReply> part = passage_->outbox().take();
      if (part->body.size() > Dispatcher::kMaxUnreadBytes) dispatcher_.read_on(number_);
      return part;
    }
    try {
      std::shared_ptr<Passage> passage = std::exchange(make_, nullptr)();
      number_ = dispatcher_.submit(passage);
      passage_ = std::move(passage);
      return std::nullopt;
    } catch (const std::exception& error) {
      return refuse_(error);
    }
  }

 private:
  Dispatcher& dispatcher_;
  const Pace pace_;
  Maker make_;
  std::function<HttpReply(const std::exception&)> refuse_;
  std::shared_ptr<Passage> passage_;
  Dispatcher::Number number_ = 0;
};

/// A reply that another thread puts in an outbox.
class OutboxExchange final : public Exchange {
 public:
  explicit OutboxExchange(std::function<void()> wake)
      : outbox_(std::make_shared<Outbox>(std::move(wake))) {}
  ~OutboxExchange() override { outbox_->close(); }

  const std::shared_ptr<Outbox>& outbox() const { return outbox_; }

  bool ready() const override { return outbox_->ready(); }
  Pace pace() const override { return Pace::quick; }
  std::optional<HttpReply> advance() override { return outbox_->take(); }

 private:
  std::shared_ptr<Outbox> outbox_;
};

class FrontApi final : public GuardedService {
 public:
  FrontApi(const ServeOptions& serve, Commons& commons, Dispatcher& dispatcher, AdminRelay& admin,
           const Logger& log)
      : GuardedService(Access(serve.api_keys, serve.allowed_origins, serve.admin_key), log),
        commons_(commons),
        dispatcher_(dispatcher),
        admin_(admin) {}

  void end_loading() { loading_ = false; }
  void drain() { draining_ = true; }

  std::optional<HttpReply> screen(const HttpRequest& request) override {
    if (request.path == "/get_load") {
      return http_error(Refusal(404, "unknown_route", "a front counts no tokens; ask for /load"));
    }
    if (request.path != relay::kPath) return GuardedService::screen(request);
    return http_error(Refusal(404, "unknown_route", "a front cannot be another's replica"));
  }

  std::unique_ptr<Exchange> open(HttpRequest request, std::function<void()> wake) override {
    const std::string path = request.path;
    if (admin::action_at(path)) {
      auto exchange = std::make_unique<OutboxExchange>(std::move(wake));
      try {
        admin_.submit(request, exchange->outbox());
      } catch (const Error& error) {
        return simple_exchange(Pace::quick, [reply = http_error(error)] { return reply; });
      }
      return exchange;
    }
    if (path == "/metrics") {
      auto exchange = std::make_unique<OutboxExchange>(std::move(wake));
      dispatcher_.scrape(exchange->outbox());
      return exchange;
    }
    const std::optional<size_t> key = key_of(request);
    if (path == "/dashboard") return simple_exchange(Pace::quick, dashboard_reply);
    if (path == "/health" || path == "/ping") {
      return simple_exchange(Pace::quick, [this] {
        check_healthy();
        return HttpReply{.body = R"({"status":"ok"})"};
      });
    }
    if (path == "/load") {
      return simple_exchange(Pace::quick, [this] {
        return HttpReply{.body = fmt::format(R"({{"server_load":{}}})", load_.load())};
      });
    }
    if (path.starts_with(kOneResponse)) {
      const auto act = request.method == "GET" ? dialects::get_response : dialects::delete_response;
      return simple_exchange(Pace::slow, [this, act, key, id = path.substr(kOneResponse.size())] {
        return HttpReply{.body = act({&commons_.responses, key}, id)};
      });
    }

    const auto refuse =
        [this, head = HttpRequest{.path = path, .id = request.id}](const std::exception& error) {
          HttpReply reply = http_error(error, head.path);
          log_reply(head, reply);
          return reply;
        };
    const Pace pace = pace_for(request.body.size());
    auto make = [this, key, request = std::move(request), wake = std::move(wake)]() mutable {
      // Probes ask for the models, and want no wait.
      if (request.path.starts_with("/v1/models")) check_healthy();
      return std::make_shared<Passage>(std::move(request), key, commons_, std::move(wake));
    };
    auto exchange = std::make_unique<PassageExchange>(dispatcher_, pace, std::move(make), refuse);
    if (dialects::dialect_at(path)) exchange->tally.emplace(load_);
    return exchange;
  }

 private:
  void check_accepting() const override {
    if (draining_) throw Refusal(503, "draining", "the server is draining, and will then stop");
  }

  void check_healthy() const {
    check_accepting();
    if (dispatcher_.any_up()) return;
    if (loading_) throw Refusal(503, "loading", "no replica is up yet; try again soon");
    throw Refusal(503, "no_replica", "no replica is up; try again soon");
  }

  Commons& commons_;
  Dispatcher& dispatcher_;
  AdminRelay& admin_;
  std::atomic<bool> loading_ = true;
  std::atomic<bool> draining_ = false;
  std::atomic<int> load_ = 0;  ///< The open requests for an answer.
};

uint64_t random_seed() {
  std::random_device random;
  return uint64_t{random()} << 32 | random();
}

}  // namespace

void run_front(const ServeOptions& serve, const FrontOptions& options, const Logger& log) {
  const bool own = options.worker_urls.empty();
  const std::string key = own                      ? openai::new_request_id()
                          : serve.api_keys.empty() ? ""
                                                   : serve.api_keys.front();
  Commons commons{.replies = {"replies", "--max-total-reply-bytes", serve.max_total_reply_bytes},
                  .responses = dialects::ResponseStore(serve.max_stored_response_bytes),
                  .api_keys = serve.api_keys,
                  .seed = options.seed.value_or(random_seed())};
  // The replicas stop after the dispatcher has let go of their requests.
  std::optional<Children> children;
  Dispatcher dispatcher(options, key, log);
  AdminRelay admin(dispatcher, serve.admin_key.value_or(""), log);
  FrontApi api(serve, commons, dispatcher, admin, log);
  HttpOptions settings = http_options(serve, log);
  settings.files_per_connection = 2;
  catch_stop_signals();
  const HttpServer http(api, settings);
  log.info("listening on {}, and waiting for the replicas", http.url());
  if (own) children.emplace(options, key, dispatcher, log);

  auto next_round = std::chrono::steady_clock::now();
  const auto run_until = [&](const auto& done) {
    while (!done()) {
      dispatcher.run_once(kTurn);
      admin.tend();
      if (!children || std::chrono::steady_clock::now() < next_round) continue;
      next_round = std::chrono::steady_clock::now() + 20ms;
      children->tend();
    }
  };
  const auto signalled = [] { return stop_signals_caught() > 0; };
  run_until([&] { return signalled() || dispatcher.any_up(); });
  api.end_loading();
  run_until([&] { return signalled() || (own ? dispatcher.all_up() : dispatcher.all_probed()); });
  if (!signalled()) {
    log.info("serving {} replica(s) at {}",
             own ? static_cast<size_t>(options.replicas) : options.worker_urls.size(), http.url());
  }
  run_until(signalled);

  api.drain();
  log.info("draining {} open requests; signal again to stop at once", http.open_requests());
  const auto overdue = [&, start = std::chrono::steady_clock::now()] {
    const Seconds elapsed = std::chrono::steady_clock::now() - start;
    return serve.shutdown_seconds && elapsed.count() >= *serve.shutdown_seconds;
  };
  run_until([&] {
    return http.open_requests() == 0 || overdue() || admin.holds_requests() ||
           stop_signals_caught() > 1;
  });
  const int open = http.open_requests();
  dispatcher.run_once(Seconds(0));  // For the last requests' lines in the log.
  if (open == 0) return;
  if (stop_signals_caught() > 1) fail("stopped by a second signal, with {} requests open", open);
  if (overdue()) log.warn("--shutdown-timeout has passed, and cuts {} requests off", open);
  if (admin.holds_requests()) log.warn("the replicas are paused, so {} requests are cut off", open);
}

}  // namespace lockstep::front
