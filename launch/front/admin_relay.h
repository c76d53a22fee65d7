#pragma once

#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "launch/front/dispatcher.h"
#include "launch/server/admin.h"

namespace lockstep::front {

/// Gives the admin routes' commands to every replica, one command at a time. It remembers those
/// that still hold, and a replica that has missed one gets no request until it has caught up.
class AdminRelay {
 public:
  /// The replicas are sent `key`.
  AdminRelay(Dispatcher& dispatcher, const std::string& key, Logger log);

  /// Any thread may call this. Throws a 400 if the request is not a command.
  void submit(const HttpRequest& request, std::shared_ptr<Outbox> outbox);

  // The rest are for the dispatcher's thread.

  void tend();
  /// Whether the replicas have been told to pause or to sleep.
  bool holds_requests() const;

 private:
  using Clock = std::chrono::steady_clock;

  struct Change {
    admin::Command command;
    std::string query;
    std::string body;
    std::string version;             ///< What the first replica that took it has loaded.
    std::shared_ptr<Outbox> outbox;  ///< Until it is answered.
  };

  struct Member {
    std::string instance;
    std::set<uint64_t> owed;  ///< The changes that this instance has yet to make.
    load::HttpClient::Ticket ticket = 0;
    Clock::time_point next_try;
    Clock::duration pause{};
  };

  /// A change on its way to the replicas that serve.
  struct Round {
    Change change;
    std::set<size_t> awaited;
    std::map<size_t, load::HttpResult> results;
  };

  void follow_instance(size_t index);
  load::HttpClient::Ticket send(size_t index, const Change& change,
                                std::function<void(load::HttpResult)> on_end);
  void ask(const Change& change);
  void begin_round(Change change);
  void end_round();
  void record(Change change, const std::set<size_t>& done);
  void catch_up(size_t index);
  void report(size_t index);

  Dispatcher& dispatcher_;
  const Logger log_;
  std::vector<Member> members_;
  std::map<uint64_t, Change> changes_;  ///< Those that still hold, in their order.
  uint64_t last_number_ = 0;
  std::deque<Change> waiting_;
  std::optional<Round> round_;
  std::mutex mutex_;
  std::vector<Change> submitted_;
  load::HttpClient client_;
};

}  // namespace lockstep::front
