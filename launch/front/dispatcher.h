#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "launch/front/front.h"
#include "launch/front/passage.h"
#include "launch/front/prefixes.h"
#include "launch/load/http_client.h"

namespace lockstep::front {

using Seconds = std::chrono::duration<double>;

/// Watches the replicas, and finds each request one, as often as that takes.
class Dispatcher {
 public:
  using Number = uint64_t;  ///< Of a request, in the order that they came.

  /// The replicas are sent `key`, unless it is empty.
  Dispatcher(const FrontOptions& options, const std::string& key, Logger log);

  // Any thread may call these.

  Number submit(std::shared_ptr<Passage> passage);
  /// Its client has gone, or has its reply.
  void forget(Number number);
  /// Its client has read what had piled up.
  void read_on(Number number);
  /// Puts all the replicas' metrics, and the front's own, in the outbox.
  void scrape(std::shared_ptr<Outbox> outbox);
  bool any_up() const { return up_ > 0; }

  /// A stream is paused while this much is unread.
  static constexpr size_t kMaxUnreadBytes = size_t{1} << 20;

  // The rest are for one thread, which does all the work.

  /// Works for at most so long.
  void run_once(Seconds timeout);
  /// For a replica that has started again. Empty while it has no address.
  void set_url(size_t index, std::string url);
  void count_restart(size_t index) { ++replicas_[index].restarts; }
  bool is_up(size_t index) const { return replicas_[index].state == State::up; }
  bool all_up() const { return up_ == replicas_.size(); }
  bool all_probed() const;
  size_t size() const { return replicas_.size(); }
  const std::string& url_of(size_t index) const { return replicas_[index].url; }
  /// Empty unless it passes its health checks.
  std::string_view instance_of(size_t index) const;
  /// From now on, the replica takes requests only if it is this instance.
  void approve(size_t index, std::string instance);
  /// For how long it has answered no health check.
  Seconds silence_of(size_t index) const;

 private:
  using Clock = std::chrono::steady_clock;
  using Ticket = load::HttpClient::Ticket;

  enum class State { unknown, up, behind, draining, silent, down };
  /// Why a request leaves a replica.
  enum Cause { died, hung, drained, failed };

  struct Replica {
    std::string url;
    State state = State::unknown;
    std::string trouble;   ///< Why it is not up.
    std::string identity;  ///< Requests move only between equal ones.
    std::string instance;
    std::optional<std::string> approved;
    bool doubted = false;  ///< It has failed a request, and gets no other until it passes a check.
    Ticket probe = 0;
    Clock::time_point next_probe;
    Clock::time_point heard;  ///< When it last sent anything, or changed its state.
    size_t open = 0;
    uint64_t last_chosen = 0;
    uint64_t restarts = 0;
    PrefixTable prefixes;
  };

  struct Trip {
    std::shared_ptr<Passage> passage;
    std::optional<size_t> replica;
    std::optional<size_t> last_replica;
    Ticket ticket = 0;
    bool paused = false;
    int fruitless = 0;  ///< Resumptions since its last output.
    int resumptions = 0;
    std::optional<Cause> cause;  ///< Why it is waiting to be resumed.
    std::optional<Clock::time_point> waiting_since;
    size_t bounces = 0;  ///< Replicas that have not taken it since then.
    std::set<size_t> refusers;
    std::optional<openai::Refusal> refusal;  ///< The last of theirs.
    Clock::time_point arrival = Clock::now();
  };

  void post(std::function<void()> work);

  void probe(size_t index);
  void judge(size_t index, const load::HttpResult& result);
  void set_state(size_t index, State state, std::string trouble);
  void doubt(size_t index);

  bool suits(const Trip& trip, size_t index) const;
  std::optional<size_t> choose(const Trip& trip) const;
  void place(Number number);
  void send(Number number, size_t index);
  void on_data(Number number, std::string_view bytes);
  void on_end(Number number, const load::HttpResult& result);
  void evacuate();
  /// `error` is what the client gets if it may not be resumed; by default, one that says so.
  void resume(Number number, Cause cause, const std::optional<openai::Refusal>& error = {});
  void detach(Trip& trip);
  void finish(Number number, const std::optional<openai::Refusal>& error = {});
  openai::Refusal no_replica() const;
  std::string own_metrics() const;

  const FrontOptions& options_;
  const Logger log_;
  std::vector<Replica> replicas_;
  std::map<Number, Trip> trips_;
  std::set<Number> waiting_;
  std::array<uint64_t, 4> resumptions_{};  ///< By cause.
  uint64_t choices_ = 0;
  Clock::time_point next_review_;
  std::atomic<size_t> up_ = 0;
  std::atomic<Number> numbers_ = 0;
  std::mutex mutex_;
  std::vector<std::function<void()>> posted_;
  std::vector<std::function<void()>> deferred_;  ///< What the client's callbacks may not do.
  load::HttpClient client_;
};

}  // namespace lockstep::front
