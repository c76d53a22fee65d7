#include "runtime/executor/local_ranks.h"

#include <pthread.h>

#include <algorithm>
#include <condition_variable>
#include <exception>
#include <utility>

#include "core/fail.h"
#include "parallel/transport/agreement.h"
#include "parallel/transport/shared_memory.h"
#include "parallel/world/watch/watchdog.h"
#include "runtime/executor/job.h"

namespace lockstep {
namespace {

double timeout_of(const EngineOptions& options) {
  constexpr double kDefault = 300;
  constexpr double kShortest = 0.01;
  constexpr double kAsGoodAsNever = 1e9;
  if (options.step_timeout == 0) return kDefault;
  if (options.step_timeout >= kShortest) return std::min(options.step_timeout, kAsGoodAsNever);
  reject("--step-timeout is {}; use {} seconds or more", options.step_timeout, kShortest);
}

Mesh mesh_of_processes(const EngineOptions& options, int processes) {
  const int stages = std::max(options.pipeline_parallel_size, 1);
  const int wanted = options.tensor_parallel_size;
  if (stages == 1 && wanted > 0 && wanted != processes) {
    reject(
        "-tp is {}, but the job has {} processes, which are the ranks; leave it out, or set "
        "LOCKSTEP_STANDALONE=1 for each to run alone",
        wanted, processes);
  }
  if (processes % stages != 0) {
    reject("-pp is {}, but the job has {} processes, which are the ranks; start a multiple of {}",
           stages, processes, stages);
  }
  if (wanted > 0 && wanted != processes / stages) {
    reject("-pp {} with -tp {} is {} ranks, but the job has {} processes; leave -tp out", stages,
           wanted, int64_t{stages} * wanted, processes);
  }
  return {stages, processes / stages};
}

/// Gives each stage its own communicators, and joins their first ranks.
void connect_stages(std::vector<Links>& all) {
  const Mesh mesh = all.front().mesh;
  const auto poll = [&all](int rank) { all[rank].control->check(); };
  auto ring = make_thread_ring(mesh.stages, [=](int place) { poll(place * mesh.width); });
  for (int first = 0; first < mesh.ranks(); first += mesh.width) {
    const auto poll_own = [=](int rank) { poll(first + rank); };
    auto control = make_thread_communicators(mesh.width, poll_own);
    auto data = make_thread_communicators(mesh.width, poll_own);
    all[first].ring = std::move(ring[first / mesh.width]);
    for (int rank = 0; rank < mesh.width; ++rank) {
      Links& links = all[first + rank];
      links.stage_control = watched(std::move(control[rank]), *links.vitals);
      links.data = watched(std::move(data[rank]), *links.vitals);
    }
  }
}

}  // namespace

/// What a stuck thread may still use when it wakes.
struct LocalRanks::Shared {
  std::shared_ptr<Job> job;
  Alarm alarm;
  std::vector<Links> links;

  std::mutex mutex;
  std::condition_variable thread_ended;
  size_t ended_threads = 0;
};

LocalRanks::LocalRanks(const EngineOptions& options, const std::function<void(const Links&)>& run)
    : shared_(std::make_shared<Shared>()), on_failure_(options.on_failure) {
  shared_->job = options.job;
  if (processes_of(options.job.get())) {
    join_processes(options);
  } else {
    start_threads(options, run);
  }
}

void LocalRanks::join_processes(const EngineOptions& options) {
  Processes& processes = *processes_of(options.job.get());
  Links& links = shared_->links.emplace_back();
  links.vitals = std::make_unique<Vitals>(shared_->alarm);
  links.neighbours = neighbours_of(options.job.get());
  Vitals& vitals = *links.vitals;
  const auto connect = [&] {
    return watched(processes.connect([&vitals] { vitals.poll(); }), vitals);
  };
  links.control = connect();

  together(*links.control, [&] {
    processes.check_thread_level(options.own_thread);
    timeout_ = timeout_of(options);
    links.mesh = mesh_of_processes(options, processes.size());
  });
  require_same(*links.control, "-pp", std::to_string(links.mesh.stages));
  if (links.mesh.stages == 1) {
    links.data = connect();
  } else {
    // A failure in another stage shows only on the communicator of the whole job.
    const auto poll = [&control = *links.control] { control.check(); };
    links.stage_control = watched(processes.connect_stage(links.mesh, poll), vitals);
    links.data = watched(processes.connect_stage(links.mesh, poll), vitals);
    links.ring = processes.connect_ring(links.mesh, poll);
  }
  // A rank beats at a pace that suits the timeout, so all need the same one.
  links.control->broadcast(&timeout_, sizeof(timeout_));

  Watchdog::Config config{.lifeline = processes.connect_lifeline(), .timeout = timeout_};
  config.ranks.resize(processes.size());
  config.ranks[processes.rank()] = &vitals;
  config.on_failure = [this](const std::string& failure) { report(failure); };
  watchdog_ = std::make_unique<Watchdog>(std::move(config));
}

void LocalRanks::start_threads(const EngineOptions& options,
                               const std::function<void(const Links&)>& run) {
  timeout_ = timeout_of(options);
  const Mesh mesh{std::max(options.pipeline_parallel_size, 1),
                  std::max(options.tensor_parallel_size, 1)};
  const int count = mesh.ranks();
  std::vector<Links>& all = shared_->links;
  const auto poll = [&all](int rank) { all[rank].vitals->poll(); };
  auto control = make_thread_communicators(count, poll);
  auto data = make_thread_communicators(count, poll);
  Watchdog::Config config{.timeout = timeout_};
  config.on_failure = [this](const std::string& failure) { report(failure); };
  for (int rank = 0; rank < count; ++rank) {
    Links& links = all.emplace_back();
    links.vitals = std::make_unique<Vitals>(shared_->alarm);
    links.control = watched(std::move(control[rank]), *links.vitals);
    links.data = watched(std::move(data[rank]), *links.vitals);
    links.mesh = mesh;
    links.ranks_are_threads = true;
    links.neighbours = neighbours_of(options.job.get());
    config.ranks.push_back(links.vitals.get());
  }
  if (mesh.stages > 1) connect_stages(all);
  try {
    for (int rank = 1; rank < count; ++rank) {
      spawn([run, rank, &links = all[rank]] {
        pthread_setname_np(pthread_self(), fmt::format("lockstep-r{}", rank).c_str());
        try {
          run(links);
        } catch (const AgreedError&) {  // NOLINT(bugprone-empty-catch): rank 0 throws it too.
        } catch (const std::exception& error) {
          links.abort(error);
        }
      });
    }
    watchdog_ = std::make_unique<Watchdog>(std::move(config));
  } catch (const std::exception& error) {
    own().abort(error);
    end_threads();
    fail("cannot start a thread for each of {} ranks: {}", count, error.what());
  }
}

LocalRanks::~LocalRanks() {
  watchdog_.reset();
  Processes* processes = processes_of(shared_->job.get());
  if (processes && failed()) processes->abandon();
  if (!processes && std::uncaught_exceptions() > 0) {
    own().abort(std::runtime_error("rank 0 has failed"));
  }
  end_threads();
}

const Links& LocalRanks::own() const { return shared_->links.front(); }

bool LocalRanks::failed() const { return shared_->alarm.raised(); }

void LocalRanks::stop_watching() { watchdog_->stop(); }

void LocalRanks::notify(std::function<void(const std::string&)> handler) {
  const std::scoped_lock lock(handlers_mutex_);
  handler_ = std::move(handler);
  if (failed()) handler_(shared_->alarm.reason());
}

void LocalRanks::notify_nobody() {
  const std::scoped_lock lock(handlers_mutex_);
  handler_ = nullptr;
  on_failure_ = nullptr;
}

void LocalRanks::report(const std::string& failure) noexcept {
  const std::scoped_lock lock(handlers_mutex_);
  const auto call = [&](const auto& handler) {
    try {
      if (handler) handler(failure);
    } catch (...) {  // NOLINT(bugprone-empty-catch): the first failure is the one that counts.
    }
  };
  call(handler_);
  call(on_failure_);
}

void LocalRanks::spawn(std::function<void()> work) {
  threads_.emplace_back([shared = shared_, work = std::move(work)] {
    work();
    const std::scoped_lock lock(shared->mutex);
    ++shared->ended_threads;
    shared->thread_ended.notify_all();
  });
}

void LocalRanks::end_threads() {
  const auto limit = kTimeToUnwind + std::chrono::duration<double>(failed() ? 0 : timeout_);
  std::unique_lock lock(shared_->mutex);
  const bool ended = shared_->thread_ended.wait_for(
      lock, limit, [&] { return shared_->ended_threads == threads_.size(); });
  lock.unlock();
  for (std::thread& thread : threads_) ended ? thread.join() : thread.detach();
}

}  // namespace lockstep
