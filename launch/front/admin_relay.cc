#include "launch/front/admin_relay.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/json.h"
#include "launch/server/relay_wire.h"

namespace lockstep::front {
namespace {

using namespace std::chrono_literals;
using admin::Command;
using openai::Refusal;
using enum admin::Action;

constexpr auto kLongestPause = 30s;

/// Whether a replica that makes the later change need not make the earlier.
bool replaces(const Command& later, const Command& earlier) {
  const auto among = [&](admin::Action one, admin::Action other) {
    return earlier.action == one || earlier.action == other;
  };
  switch (later.action) {
    case pause:
    case resume:
      return among(pause, resume);
    case sleep:
      return earlier.action == sleep && earlier.level <= later.level;
    case wake_up:
      return later.tags.empty() ? among(sleep, wake_up)
                                : earlier.action == wake_up && earlier.tags == later.tags;
    case load_lora:
    case unload_lora:
      return among(load_lora, unload_lora) && earlier.lora.name == later.lora.name;
    default:
      return earlier.action == later.action;
  }
}

bool answered(const load::HttpResult& result) { return result.failure.empty(); }
bool succeeded(const load::HttpResult& result) { return answered(result) && result.status == 200; }

std::string version_in(const load::HttpResult& result) {
  return result.body.substr(0, result.body.find('\n'));
}

bool says_awake(const load::HttpResult& result) {
  const Json reply = Json::parse(result.body.substr(result.body.find('\n') + 1), nullptr, false);
  return reply.contains("status") && reply["status"] == "awake";
}

HttpReply reply_in(const load::HttpResult& result, admin::Action action) {
  if (!answered(result)) {
    return http_error(
        Refusal(502, "bad_gateway",
                fmt::format("no replica answered ({}); send it again", result.failure)));
  }
  if (succeeded(result)) {
    return {.content_type = admin::content_type(action),
            .body = result.body.substr(result.body.find('\n') + 1)};
  }
  const Refusal refusal = refusal_in(result.status, result.body);
  if (result.status != 401 && refusal.kind() != "unknown_route") return http_error(refusal);
  return http_error(
      Refusal(502, "bad_gateway",
              "a replica refuses the front's admin key; give `lockstep route` and its "
              "workers the same --admin-key"));
}

/// Why a replica is not as a change has left the others. Empty if it is.
std::string trouble_in(const load::HttpResult& result, const Command& command,
                       const std::string& version) {
  if (!answered(result)) return result.failure;
  if (succeeded(result)) {
    return version_in(result) == version ? ""
                                         : "the folder holds other weights than the rest loaded";
  }
  const Refusal refusal = refusal_in(result.status, result.body);
  return command.action == unload_lora && refusal.kind() == "model_not_found" ? "" : refusal.what();
}

std::string_view path_of(const Command& command) {
  return admin::kPaths[static_cast<size_t>(command.action)];
}

HttpReply no_replica() {
  return http_error(Refusal(503, "no_replica", "no replica is up; try again soon"));
}

}  // namespace

AdminRelay::AdminRelay(Dispatcher& dispatcher, const std::string& key, Logger log)
    : dispatcher_(dispatcher),
      log_(std::move(log)),
      members_(dispatcher.size()),
      client_(key, Seconds(0), load::HttpClient::Proxy::none) {}

void AdminRelay::submit(const HttpRequest& request, std::shared_ptr<Outbox> outbox) {
  Change change{.command = admin::parse(request),
                .query = request.query,
                .body = request.body,
                .outbox = std::move(outbox)};
  if (admin::only_asks(change.command.action)) {
    change.body.clear();
  } else if (change.body.empty()) {
    change.body = " ";  // None would make it a GET.
  }
  const std::scoped_lock lock(mutex_);
  submitted_.push_back(std::move(change));
}

bool AdminRelay::holds_requests() const {
  return std::ranges::any_of(changes_, [](const auto& entry) {
    return entry.second.command.action == pause || entry.second.command.action == sleep;
  });
}

void AdminRelay::tend() {
  std::unique_lock lock(mutex_);
  std::vector<Change> submitted = std::exchange(submitted_, {});
  lock.unlock();
  if (client_.active() > 0) client_.poll(Seconds(0));
  for (size_t index = 0; index < members_.size(); ++index) follow_instance(index);
  for (Change& change : submitted) {
    if (admin::only_asks(change.command.action)) {
      ask(change);
    } else {
      waiting_.push_back(std::move(change));
    }
  }
  if (round_ && round_->awaited.empty()) end_round();
  while (!round_ && !waiting_.empty()) {
    Change next = std::move(waiting_.front());
    waiting_.pop_front();
    begin_round(std::move(next));
  }
  for (size_t index = 0; index < members_.size(); ++index) catch_up(index);
}

void AdminRelay::follow_instance(size_t index) {
  Member& member = members_[index];
  const std::string_view instance = dispatcher_.instance_of(index);
  if (!instance.empty() && instance == member.instance) return;
  client_.cancel(std::exchange(member.ticket, 0));
  if (round_ && round_->awaited.erase(index) > 0)
    round_->results[index] = {.failure = "it has stopped"};
  // One that is silent may come back as it was.
  if (instance.empty()) return;
  member = {.instance = std::string(instance)};
  if (round_) round_->results.erase(index);
  for (const auto& [number, change] : changes_) member.owed.insert(number);
  report(index);
}

load::HttpClient::Ticket AdminRelay::send(size_t index, const Change& change,
                                          std::function<void(load::HttpResult)> on_end) {
  return client_.start(
      {.url = fmt::format("{}{}?{}&{}{}", dispatcher_.url_of(index), path_of(change.command),
                          change.query, relay::kInstance, members_[index].instance),
       .body = change.body,
       .on_end = std::move(on_end)});
}

void AdminRelay::ask(const Change& change) {
  for (size_t index = 0; index < members_.size(); ++index) {
    if (dispatcher_.instance_of(index).empty() || !members_[index].owed.empty()) continue;
    send(index, change,
         [outbox = change.outbox, action = change.command.action](const load::HttpResult& result) {
           outbox->put(reply_in(result, action));
         });
    return;
  }
  change.outbox->put(no_replica());
}

void AdminRelay::begin_round(Change change) {
  std::set<size_t> current;
  std::set<size_t> behind;
  for (size_t index = 0; index < members_.size(); ++index) {
    const Member& member = members_[index];
    if (dispatcher_.instance_of(index).empty()) continue;
    (member.owed.empty() ? current : behind).insert(index);
  }
  // If none can catch up, as when the weights' folder has gone, this change may be the cure.
  const std::set<size_t>& chosen = current.empty() ? behind : current;
  if (chosen.empty()) return change.outbox->put(no_replica());
  round_ = Round{.change = std::move(change), .awaited = chosen};
}

void AdminRelay::end_round() {
  Round round = *std::exchange(round_, std::nullopt);
  Change& change = round.change;
  const std::shared_ptr<Outbox> outbox = std::move(change.outbox);
  if (round.results.empty()) return outbox->put(no_replica());
  const auto best = std::ranges::min_element(round.results, {}, [](const auto& entry) {
    return succeeded(entry.second) ? 0 : answered(entry.second) ? 1 : 2;
  });
  HttpReply reply = reply_in(best->second, change.command.action);
  if (succeeded(best->second)) {
    change.version = version_in(best->second);
    std::set<size_t> done;
    for (const auto& [index, result] : round.results) {
      const std::string trouble = trouble_in(result, change.command, change.version);
      if (trouble.empty()) done.insert(index);
      // One that was lost catches up when it is back, as any other does.
      if (trouble.empty() || !answered(result)) continue;
      reply = http_error(Refusal(
          502, "bad_gateway",
          fmt::format(
              "other replicas have made the change, but replica {} has not: {}. It takes no "
              "requests until it has, and is asked again",
              index, trouble)));
    }
    // The last of several wakes, each of one part, has ended the sleep as one of all parts does.
    if (change.command.action == wake_up && says_awake(best->second)) {
      change.command.tags.clear();
      change.query.clear();
    }
    record(change, done);
  }
  log_.info("{} {}{}{}", path_of(change.command), reply.status, reply.reason.empty() ? "" : " ",
            reply.reason);
  outbox->put(std::move(reply));
}

void AdminRelay::record(Change change, const std::set<size_t>& done) {
  std::erase_if(changes_,
                [&](const auto& entry) { return replaces(change.command, entry.second.command); });
  if (change.command.action == load_lora) {
    // A replica that catches up may have an older version of it.
    const LoraRequest& lora = change.command.lora;
    change.body =
        to_text({{"lora_name", lora.name}, {"lora_path", lora.path}, {"load_inplace", true}});
  }
  changes_.emplace(++last_number_, std::move(change));
  for (size_t index = 0; index < members_.size(); ++index) {
    Member& member = members_[index];
    std::erase_if(member.owed, [&](uint64_t number) { return !changes_.contains(number); });
    if (!done.contains(index)) member.owed.insert(last_number_);
    member.next_try = {};
    report(index);
  }
}

void AdminRelay::catch_up(size_t index) {
  Member& member = members_[index];
  if (member.ticket != 0 || dispatcher_.instance_of(index).empty()) return;
  if (round_ && round_->awaited.contains(index)) {
    member.ticket = send(index, round_->change, [this, index](load::HttpResult result) {
      members_[index].ticket = 0;
      round_->awaited.erase(index);
      round_->results[index] = std::move(result);
    });
    return;
  }
  // It must not make an old change after the one that replaces it.
  if (round_ && round_->results.contains(index)) return;
  if (member.owed.empty() || Clock::now() < member.next_try) return;
  const uint64_t number = *member.owed.begin();
  const Change& change = changes_.at(number);
  member.ticket = send(index, change, [this, index, number](const load::HttpResult& result) {
    Member& asked = members_[index];
    asked.ticket = 0;
    const auto found = changes_.find(number);
    if (found == changes_.end()) return;
    const Command& command = found->second.command;
    const std::string trouble = trouble_in(result, command, found->second.version);
    if (trouble.empty()) {
      asked.owed.erase(number);
      asked.pause = {};
      return report(index);
    }
    asked.pause = std::clamp<Clock::duration>(2 * asked.pause, 1s, kLongestPause);
    asked.next_try = Clock::now() + asked.pause;
    log_.warn("replica {} cannot catch up on {}: {}; trying again", index, path_of(command),
              trouble);
  });
}

void AdminRelay::report(size_t index) {
  if (changes_.empty()) return;
  const Member& member = members_[index];
  dispatcher_.approve(index, member.owed.empty() ? member.instance : "");
}

}  // namespace lockstep::front
