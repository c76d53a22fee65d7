#include "launch/cli/session.h"

#include <future>
#include <thread>
#include <utility>

#include "core/fail.h"
#include "launch/cli/exit_timer.h"

namespace lockstep::cli {
namespace {

// Time for the open requests to get their errors, and for the usual way out.
constexpr int kSecondsAfterFailure = 5;
constexpr int kSecondsToLeave = 60;
constexpr std::chrono::seconds kUsualTimeToJoin{10};
constexpr std::chrono::seconds kTimeToBeEnded{2};

/// The other ranks are already loading the model, and would wait for this one for ever. A rank
/// that fails to load makes all of them give up, so this one tries with no model.
void call_off_loading(EngineOptions options) {
  options.model.clear();
  try {
    const Engine never(options);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the failure is what was wanted.
  }
}

}  // namespace

void Session::join() {
  std::future<void> reminder;
  std::promise<void> joining;  // Its end, which comes first, ends the reminder's wait.
  if (processes() > 1) {
    reminder = std::async(std::launch::async, [this, joined = joining.get_future()] {
      if (joined.wait_for(kUsualTimeToJoin) != std::future_status::timeout) return;
      log().warn(
          "still waiting for all {} of the launcher's processes to start Lockstep; to run this one "
          "alone, set LOCKSTEP_STANDALONE=1",
          processes());
    });
  }
  job_ = Job::join();
  launch_.rank = job_->rank();
  logs_errors_ = leads();
}

void Session::take_place(std::optional<Place> place, const std::vector<std::string>& arguments) {
  if (!place) {
    if (!job_) join();
    return;
  }
  if (job_ && job_->size() > 1) {
    reject("the launcher has started this job with MPI; leave out --nnodes and --master-addr");
  }
  Rendezvous& rendezvous = place->rendezvous;
  const bool heads_node = !rendezvous.nodes.empty() && !place->is_child;
  launch_.rank = rendezvous.rank;
  launch_.size = rendezvous.world_size;
  logs_errors_ = true;
  // A node's one command has a log of its own, so it says what it waits for.
  console_.set_rank(heads_node ? 0 : launch_.rank);
  if (place->is_child) {
    NodeRanks::attach_to_parent();
  } else {
    rendezvous.log = log_sink();
  }
  // At the first poll, so that what is wrong with the flags is said once.
  bool started = false;
  rendezvous.poll = [&] {
    if (!std::exchange(started, true)) node_ranks_.start(arguments, launch_.rank, place->children);
    node_ranks_.check();
  };
  try {
    job_ = join_job(rendezvous);
  } catch (...) {
    // An error that all the node's ranks meet is said once, by the first, which ends the rest.
    place->is_child ? std::this_thread::sleep_for(kTimeToBeEnded) : node_ranks_.kill_all();
    throw;
  }
  heads_other_node_ = heads_node && !leads();
  if (heads_other_node_) {
    log().info("all {} ranks have met; node 0 leads, and this one ends with it", processes());
  }
  console_.set_rank(launch_.rank);
  logs_errors_ = leads() || heads_node;
}

LogSink Session::log_sink() {
  return [this](LogLevel level, std::string_view message) { console_.log(level, message); };
}

EngineOptions Session::attach(EngineOptions options) {
  options.job = job_;
  options.log = log_sink();
  options.progress = [this](std::string_view file, uint64_t done, uint64_t total) {
    constexpr uint64_t kWorthABar = 1 << 20;
    if (total < kWorthABar) return;
    console_.progress(static_cast<double>(done) / static_cast<double>(total),
                      fmt::format("{}, {} of {}", file, in_bytes(done), in_bytes(total)));
  };
  options.on_failure = [rank = launch_.rank](std::string_view reason) {
    exit_within(kSecondsAfterFailure, rank, std::string(reason));
  };
  return options;
}

void Session::prepare_on_each_rank(const std::function<void()>& work) {
  try {
    work();
  } catch (...) {
    logs_errors_ = true;
    if (job_ && processes() > 1) call_off_loading(attach({}));
    throw;
  }
}

void Session::run(EngineOptions options, const Steps& steps) {
  options = attach(std::move(options));
  if (!steps.bounded_queue) options.max_queued_requests = 0;
  try {
    if (leads() && steps.prepare) steps.prepare();
  } catch (...) {
    if (processes() > 1) call_off_loading(options);
    throw;
  }
  watch(std::move(options), [&](const EngineOptions& watched) {
    Engine engine(watched);
    logs_errors_ = true;
    if (leads()) {
      steps.work(engine);
    } else {
      engine.follow();
    }
  });
}

void Session::watch(EngineOptions options, const std::function<void(const EngineOptions&)>& work) {
  std::string failure;  // The library's thread writes it, and has ended when the work has.
  options.on_failure = [&failure, exit = options.on_failure](std::string_view reason) {
    failure = reason;
    exit(reason);
  };
  try {
    work(options);
  } catch (...) {
    // Rank 0 may be gone or stuck, and the launcher kills it as soon as this rank has exited.
    logs_errors_ |= !failure.empty();
    throw;
  }
  if (!failure.empty()) {
    logs_errors_ = true;
    fail("{}", failure);
  }
  // Leaving the job waits for the others, and no watchdog is left.
  if (processes() > 1) {
    exit_within(kSecondsToLeave, launch_.rank, "the work is done, but another rank does not exit");
  }
}

int Session::report(const std::exception& error) {
  if (logs_errors_) {
    const bool no_memory = dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
    console_.log(LogLevel::error, no_memory ? "out of memory" : error.what());
  }
  return exit_status(error);
}

int exit_status(const std::exception& error) {
  const auto* ours = dynamic_cast<const Error*>(&error);
  return ours && ours->code() == ErrorCode::invalid_argument ? 2 : 1;
}

}  // namespace lockstep::cli
