#include "launch/front/dispatcher.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <tuple>
#include <utility>

#include "launch/front/merged_metrics.h"
#include "launch/server/relay_wire.h"

namespace lockstep::front {
namespace {

using namespace std::chrono_literals;
using openai::Refusal;

constexpr auto kProbeInterval = 250ms;
constexpr auto kReviewInterval = 50ms;
/// A replica with a prompt's prefix may have so many more requests than the least busy one, and a
/// quarter more again.
constexpr size_t kSlack = 4;
constexpr std::array kCauseNames = {"died", "hung", "drained", "failed"};

/// Leaves the escapes that are there.
std::string escaped(std::string_view path) {
  std::string result;
  for (const char c : path) {
    const auto byte = static_cast<unsigned char>(c);
    const bool plain = std::isalnum(byte) != 0 || std::string_view("/%-._~").find(c) != path.npos;
    result += plain ? std::string(1, c) : fmt::format("%{:02X}", byte);
  }
  return result;
}

}  // namespace

Dispatcher::Dispatcher(const FrontOptions& options, const std::string& key, Logger log)
    : options_(options),
      log_(std::move(log)),
      replicas_(options.worker_urls.empty() ? options.replicas : options.worker_urls.size()),
      client_(key, Seconds(0), load::HttpClient::Proxy::none) {
  for (size_t index = 0; index < options.worker_urls.size(); ++index) {
    set_url(index, options.worker_urls[index]);
  }
}

void Dispatcher::post(std::function<void()> work) {
  {
    const std::scoped_lock lock(mutex_);
    posted_.push_back(std::move(work));
  }
  client_.wake();
}

Dispatcher::Number Dispatcher::submit(std::shared_ptr<Passage> passage) {
  const Number number = ++numbers_;
  post([this, number, passage = std::move(passage)] {
    trips_[number].passage = passage;
    place(number);
  });
  return number;
}

void Dispatcher::forget(Number number) {
  post([this, number] {
    if (trips_.contains(number)) finish(number);
  });
}

void Dispatcher::read_on(Number number) {
  post([this, number] {
    const auto found = trips_.find(number);
    if (found == trips_.end() || !std::exchange(found->second.paused, false)) return;
    client_.set_paused(found->second.ticket, false);
  });
}

void Dispatcher::run_once(Seconds timeout) {
  client_.poll(deferred_.empty() ? timeout : Seconds(0));
  for (const auto& work : std::exchange(deferred_, {})) work();
  std::vector<std::function<void()>> posted;
  {
    const std::scoped_lock lock(mutex_);
    posted.swap(posted_);
  }
  for (const auto& work : posted) {
    work();
    for (const auto& more : std::exchange(deferred_, {})) more();
  }

  const Clock::time_point now = Clock::now();
  for (size_t index = 0; index < replicas_.size(); ++index) {
    const Replica& replica = replicas_[index];
    if (!replica.url.empty() && replica.probe == 0 && now >= replica.next_probe) probe(index);
  }
  if (now < next_review_) return;
  next_review_ = now + kReviewInterval;
  evacuate();
  for (const Number number : std::exchange(waiting_, {})) place(number);
}

// The replicas' health.

void Dispatcher::set_url(size_t index, std::string url) {
  Replica& replica = replicas_[index];
  client_.cancel(std::exchange(replica.probe, 0));
  if (url.empty()) set_state(index, State::down, "its process has ended");
  replica.url = std::move(url);
  replica.heard = replica.next_probe = Clock::now();
}

bool Dispatcher::all_probed() const {
  return std::ranges::count(replicas_, State::unknown, &Replica::state) == 0;
}

Seconds Dispatcher::silence_of(size_t index) const {
  const Replica& replica = replicas_[index];
  return replica.state == State::silent ? Clock::now() - replica.heard : Seconds(0);
}

std::string_view Dispatcher::instance_of(size_t index) const {
  const Replica& replica = replicas_[index];
  if (replica.state != State::up && replica.state != State::behind) return {};
  return replica.instance;
}

void Dispatcher::approve(size_t index, std::string instance) {
  Replica& replica = replicas_[index];
  replica.approved = std::move(instance);
  // Its identity may have changed too, so it gets nothing before a new check.
  replica.doubted = replica.state == State::up;
  client_.cancel(std::exchange(replica.probe, 0));
  replica.next_probe = {};
}

void Dispatcher::probe(size_t index) {
  replicas_[index].probe = client_.start({
      .url = replicas_[index].url + std::string(relay::kPath),
      .on_end = [this, index](const load::HttpResult& result) { judge(index, result); },
      .timeout = Seconds(options_.probe_seconds),
  });
}

void Dispatcher::judge(size_t index, const load::HttpResult& result) {
  Replica& replica = replicas_[index];
  const Clock::time_point now = Clock::now();
  replica.probe = 0;
  replica.next_probe = now + kProbeInterval;
  if (result.timed_out) {
    // One that is sending tokens is only busy.
    if (now - replica.heard < Seconds(options_.probe_seconds / 2)) return;
    return set_state(index, State::silent, "it does not answer within --health-check-timeout-secs");
  }
  if (!result.failure.empty()) return set_state(index, State::down, result.failure);
  replica.heard = now;
  if (result.status == 200) {
    const size_t line = result.body.find('\n');
    replica.identity = result.body.substr(0, line);
    replica.instance = result.body.substr(line + 1);
    if (replica.approved && replica.approved != replica.instance)
      return set_state(index, State::behind, "it is catching up on the admin routes' changes");
    return set_state(index, State::up, {});
  }
  if (result.status != 503) {
    return set_state(index, State::down,
                     fmt::format("it answers {} with a {}; give the address of a `lockstep serve` "
                                 "of this release",
                                 relay::kPath, result.status));
  }
  const Refusal refusal = refusal_in(result.status, result.body);
  set_state(index, refusal.kind() == "draining" ? State::draining : State::down, refusal.what());
}

void Dispatcher::set_state(size_t index, State state, std::string trouble) {
  Replica& replica = replicas_[index];
  if (std::exchange(replica.doubted, false) || state != replica.state) next_review_ = {};
  const State before = std::exchange(replica.state, state);
  replica.trouble = std::move(trouble);
  if (state == before) return;
  replica.heard = Clock::now();
  up_ = std::ranges::count(replicas_, State::up, &Replica::state);
  if (state == State::down) replica.prefixes.clear();
  if (state == State::up) return log_.info("replica {} is up, at {}", index, replica.url);
  // The front's own replicas start by loading.
  if (before != State::unknown || !options_.worker_urls.empty()) {
    log_.warn("replica {} is not up: {}", index, replica.trouble);
  }
}

void Dispatcher::doubt(size_t index) {
  Replica& replica = replicas_[index];
  if (replica.state != State::up || std::exchange(replica.doubted, true)) return;
  // The answer to a check that is under way may be older than the failure.
  client_.cancel(std::exchange(replica.probe, 0));
  replica.next_probe = {};
}

// The requests.

bool Dispatcher::suits(const Trip& trip, size_t index) const {
  const Replica& replica = replicas_[index];
  const std::string& identity = trip.passage->identity();
  return replica.state == State::up && (identity.empty() || identity == replica.identity);
}

std::optional<size_t> Dispatcher::choose(const Trip& trip) const {
  std::vector<size_t> candidates;
  size_t least = SIZE_MAX;
  for (size_t index = 0; index < replicas_.size(); ++index) {
    if (!suits(trip, index) || replicas_[index].doubted || trip.refusers.contains(index)) continue;
    candidates.push_back(index);
    least = std::min(least, replicas_[index].open);
  }
  if (candidates.empty()) return std::nullopt;
  const std::vector<uint64_t>& prefixes = trip.passage->prefixes();
  return std::ranges::min(candidates, {}, [&](size_t index) {
    const Replica& replica = replicas_[index];
    const size_t match = replica.prefixes.match(prefixes);
    const bool counts = 4 * match >= prefixes.size() && replica.open < least + least / 4 + kSlack;
    return std::tuple(prefixes.size() - (counts ? match : 0), replica.open, replica.last_chosen);
  });
}

void Dispatcher::place(Number number) {
  Trip& trip = trips_.at(number);
  const Clock::time_point now = Clock::now();
  const bool overdue = now - trip.waiting_since.value_or(now) >= Seconds(options_.wait_seconds);
  if (!trip.waiting_since) trip.waiting_since = now;
  if (overdue && trip.bounces > 2 * replicas_.size()) {
    return finish(number, trip.refusal.value_or(no_replica()));
  }
  if (const std::optional<size_t> index = choose(trip)) return send(number, *index);

  bool any = false;
  bool undecided = false;
  for (size_t index = 0; index < replicas_.size(); ++index) {
    any = any || suits(trip, index);
    undecided = undecided || (suits(trip, index) && replicas_[index].doubted);
  }
  if (!undecided && any) {
    // All have refused it. One that is new gets the refusal, as it would from a single server.
    if (overdue || (!trip.cause && trip.resumptions == 0)) {
      return finish(number, trip.refusal.value_or(no_replica()));
    }
    trip.refusers.clear();
  } else if (!undecided) {
    if (overdue) return finish(number, no_replica());
    trip.refusers.clear();
  }
  waiting_.insert(number);
}

void Dispatcher::send(Number number, size_t index) {
  Trip& trip = trips_.at(number);
  Replica& replica = replicas_[index];
  Passage& passage = *trip.passage;
  trip.replica = trip.last_replica = index;
  ++replica.open;
  replica.last_chosen = passage.relayed() ? ++choices_ : replica.last_chosen;
  replica.prefixes.add(passage.prefixes());
  load::HttpRequest request{
      .url = replica.url + escaped(passage.relayed() ? relay::kPath : passage.path()) +
             (replica.approved ? fmt::format("?{}{}", relay::kInstance, replica.instance) : ""),
      .body = passage.begin_attempt(),
      .on_end = [this, number](const load::HttpResult& result) { on_end(number, result); },
      .id = passage.id()};
  request.on_data = [this, number](std::string_view bytes) { on_data(number, bytes); };
  request.on_accepted = [this, &trip] {
    trip.waiting_since.reset();
    trip.bounces = 0;
    trip.refusers.clear();
    trip.refusal.reset();
    if (const std::optional<Cause> cause = std::exchange(trip.cause, std::nullopt)) {
      ++resumptions_[*cause];
      ++trip.resumptions;
    }
    trip.passage->accept();
  };
  trip.ticket = client_.start(std::move(request));
}

void Dispatcher::on_data(Number number, std::string_view bytes) {
  Trip& trip = trips_.at(number);
  Passage& passage = *trip.passage;
  Replica& replica = replicas_[*trip.replica];
  replica.heard = Clock::now();
  if (trip.refusal || passage.ended()) return;
  const auto defer = [&](std::function<void()> work) {
    deferred_.emplace_back([this, number, ticket = trip.ticket, work = std::move(work)] {
      const auto found = trips_.find(number);
      if (found != trips_.end() && found->second.ticket == ticket) work();
    });
  };
  const size_t outputs = passage.outputs();
  try {
    passage.receive(bytes);
  } catch (const Refusal& error) {
    trip.refusal = error;
  } catch (const std::exception& error) {
    const openai::Reply reply = openai::error_reply(error);
    trip.refusal = refusal_in(reply.status, reply.body);
  }
  if (passage.outputs() > outputs) trip.fruitless = 0;
  if (passage.ended()) {
    replica.prefixes.add(passage.prefixes());
  } else if (trip.refusal) {
    defer([this, number] { on_end(number, {.status = 200}); });
  } else if (!trip.paused && passage.outbox().unread() > kMaxUnreadBytes) {
    trip.paused = true;
    defer([this, &trip] { client_.set_paused(trip.ticket, trip.paused); });
  }
}

void Dispatcher::on_end(Number number, const load::HttpResult& result) {
  Trip& trip = trips_.at(number);
  Passage& passage = *trip.passage;
  const size_t index = *trip.replica;
  if (passage.ended()) return finish(number);
  const bool whole = result.failure.empty();
  const bool accepted = result.status == 200;

  if (accepted && trip.refusal) {
    // Whether the engine failed or only this request did, another try will show.
    const Refusal error = *std::exchange(trip.refusal, std::nullopt);
    if (error.status() != 500 && error.kind() != "unavailable") return finish(number, error);
    doubt(index);
    return resume(number, failed, error);
  }
  if (accepted && whole && !passage.relayed()) {
    passage.answer_as_received();
    return finish(number);
  }
  if (accepted || (!whole && result.sent)) {
    doubt(index);
    return resume(number, died);
  }
  if (whole && result.status == 401) {
    return finish(number, Refusal(502, "bad_gateway",
                                  "a replica refuses the front's API key; give `lockstep route` a "
                                  "first --api-key that its replicas take"));
  }
  if (whole && result.status != 429 && result.status < 500) {
    return finish(number, refusal_in(result.status, result.body));
  }
  if (whole && result.status == 500) {
    doubt(index);
    return resume(number, failed, refusal_in(result.status, result.body));
  }
  if (result.status != 429) doubt(index);
  if (whole) {
    trip.refusers.insert(index);
    trip.refusal = refusal_in(result.status, result.body);
  }
  ++trip.bounces;
  detach(trip);
  place(number);
}

// A request stays on a replica that is not up until it has somewhere better to go.
void Dispatcher::evacuate() {
  const auto strands = [](const Replica& each) { return each.state != State::up && each.open > 0; };
  if (std::ranges::none_of(replicas_, strands)) return;
  std::vector<Number> stranded;
  for (const auto& [number, trip] : trips_) {
    if (trip.replica && strands(replicas_[*trip.replica])) stranded.push_back(number);
  }
  for (const Number number : stranded) {
    const Trip& trip = trips_.at(number);
    const Replica& replica = replicas_[*trip.replica];
    if (trip.passage->ended()) {
      finish(number);
    } else if (replica.state == State::draining || replica.state == State::behind) {
      if (trip.passage->resumable() && choose(trip)) resume(number, drained);
    } else if (choose(trip)) {
      resume(number, replica.state == State::silent ? hung : died);
    } else if (Clock::now() - replica.heard > Seconds(options_.wait_seconds)) {
      finish(number, no_replica());
    }
  }
}

void Dispatcher::resume(Number number, Cause cause, const std::optional<Refusal>& error) {
  Trip& trip = trips_.at(number);
  if (!trip.passage->resumable()) {
    return finish(number, error.value_or(Refusal(500, "internal_error",
                                                 "the replica was lost, and the answer is too long "
                                                 "to resume; split the request")));
  }
  if (cause != drained && ++trip.fruitless > options_.max_resumptions) {
    const std::string message = fmt::format(
        "the request has lost {} replica(s) with no new token, and --max-resumptions is {}",
        trip.fruitless, options_.max_resumptions);
    return finish(number, error.value_or(Refusal(500, "too_many_resumptions", message)));
  }
  trip.cause = cause;
  trip.waiting_since.reset();
  detach(trip);
  place(number);
}

void Dispatcher::detach(Trip& trip) {
  client_.cancel(std::exchange(trip.ticket, 0));
  trip.paused = false;
  if (trip.replica) --replicas_[*std::exchange(trip.replica, std::nullopt)].open;
}

void Dispatcher::finish(Number number, const std::optional<Refusal>& error) {
  Trip& trip = trips_.at(number);
  Passage& passage = *trip.passage;
  if (error) passage.fail(*error);
  detach(trip);
  if (passage.relayed() || passage.outcome() != "200") {
    log_.info("request {}: {:.200} {} in {:.3f} s{}{}{}", passage.id(), passage.path(),
              passage.outcome(), Seconds(Clock::now() - trip.arrival).count(), passage.usage(),
              trip.last_replica ? fmt::format("; replica {}", *trip.last_replica) : "",
              trip.resumptions > 0 ? fmt::format("; resumptions: {}", trip.resumptions) : "");
  }
  waiting_.erase(number);
  trips_.erase(number);
}

Refusal Dispatcher::no_replica() const {
  return {503, "no_replica",
          fmt::format("no replica could take the request within the --max-replica-wait of {} s; "
                      "try again",
                      options_.wait_seconds)};
}

// Metrics.

void Dispatcher::scrape(std::shared_ptr<Outbox> outbox) {
  post([this, outbox = std::move(outbox)] {
    const auto pages = std::make_shared<std::vector<std::string>>(replicas_.size());
    const auto missing = std::make_shared<size_t>(1);
    const auto arrived = [this, outbox, pages, missing] {
      if (--*missing > 0) return;
      outbox->put({.content_type = kMetricsType, .body = merge_metrics(*pages) + own_metrics()});
    };
    for (size_t index = 0; index < replicas_.size(); ++index) {
      const Replica& replica = replicas_[index];
      if (instance_of(index).empty() && replica.state != State::draining) continue;
      ++*missing;
      const auto keep = [pages, index, arrived](load::HttpResult result) {
        const bool whole = result.status == 200 && result.failure.empty();
        if (whole) (*pages)[index] = std::move(result.body);
        arrived();
      };
      client_.start({.url = replica.url + "/metrics",
                     .on_end = keep,
                     .timeout = Seconds(options_.probe_seconds)});
    }
    arrived();
  });
}

std::string Dispatcher::own_metrics() const {
  std::string page;
  std::string name;
  const auto family = [&](std::string_view own, std::string_view type, std::string_view help) {
    name = options_.metrics_prefix + std::string(own);
    page += fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", name, help, type);
  };
  const auto each_replica = [&](const auto& value_of) {
    for (size_t index = 0; index < replicas_.size(); ++index) {
      page += fmt::format("{}{{engine=\"{}\"}} {}\n", name, index, value_of(replicas_[index]));
    }
  };
  family("resumptions_total", "counter", "Requests that went on after they had lost a replica.");
  for (size_t cause = 0; cause < kCauseNames.size(); ++cause) {
    page += fmt::format("{}{{reason=\"{}\"}} {}\n", name, kCauseNames[cause], resumptions_[cause]);
  }
  family("requests_waiting_for_replica", "gauge", "Requests that no replica can take yet.");
  page += fmt::format("{} {}\n", name, waiting_.size());
  family("replica_up", "gauge", "1 for a replica that takes requests.");
  each_replica([](const Replica& replica) { return replica.state == State::up ? 1 : 0; });
  family("replica_open_requests", "gauge", "Requests that the front has on a replica.");
  each_replica([](const Replica& replica) { return replica.open; });
  family("replica_restarts_total", "counter", "Times that the front has lost a replica's process.");
  each_replica([](const Replica& replica) { return replica.restarts; });
  return page;
}

}  // namespace lockstep::front
