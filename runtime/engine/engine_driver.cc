#include "runtime/engine/engine_driver.h"

#include <pthread.h>

#include <future>
#include <utility>

#include "core/fail.h"

namespace lockstep {

EngineDriver::EngineDriver(Rank& rank, const SchedulerConfig& config, EngineCore::Parts parts,
                           const EngineOptions& options)
    : rank_(rank),
      ranks_(parts.ranks),
      outbox_(parts.outbox),
      log_(parts.log),
      max_queued_(options.max_queued_requests),
      own_thread_(options.own_thread),
      core_(config, watched(std::move(parts))),
      figures_{.free_blocks = config.num_blocks} {
  if (own_thread_) thread_ = std::thread([this] { run(); });
}

bool EngineDriver::stop() {
  std::unique_lock lock(mutex_);
  if (std::exchange(stopping_, true)) return true;
  wake_.notify_one();
  // The watchdog closes the engine if the turn hangs.
  idle_.wait(lock, [&] { return !turn_start_ || closed_; });
  const auto turn_is_over = [&] { return !turn_start_; };
  if (!failure_.empty() && !idle_.wait_for(lock, kTimeToUnwind, turn_is_over)) {
    if (own_thread_) thread_.detach();
    return false;
  }
  lock.unlock();
  if (own_thread_) {
    thread_.join();
  } else {
    take_turn(false);
  }
  return true;
}

EngineCore::Parts EngineDriver::watched(EngineCore::Parts parts) {
  parts.on_figures = [this](const SchedulerFigures& figures) {
    const std::scoped_lock lock(mutex_);
    figures_ = figures;
  };
  return parts;
}

void EngineDriver::run() {
  pthread_setname_np(pthread_self(), "lockstep-r0");
  do {
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [&] { return has_work_ || stopped() || !inbox_.empty(); });
  } while (take_turn(true));
}

/// Waits in line for the turn. False if the engine closes first, as it does when a turn hangs.
bool EngineDriver::claim_turn() {
  std::unique_lock lock(mutex_);
  const uint64_t ticket = turns_claimed_++;
  idle_.wait(lock, [&] { return turns_taken_ == ticket || closed_; });
  if (!closed_) turn_start_ = Clock::now();
  return !closed_;
}

/// Takes in what was asked for, and may run a step. False once the engine has stopped.
bool EngineDriver::take_turn(bool steps) {
  if (!claim_turn()) return false;
  std::unique_lock core_lock(core_mutex_);
  turn_holder_ = std::this_thread::get_id();
  std::unique_lock lock(mutex_);
  const bool goes_on = !stopped();
  Inbox inbox = goes_on ? take_inbox() : Inbox();
  lock.unlock();
  try {
    for (Submission& submission : inbox.submissions) core_.add(std::move(submission));
    for (const RequestId request : inbox.cancellations) core_.cancel(request);
    for (const auto& errand : inbox.errands) errand(core_lock);
    if (!goes_on) {
      close({});
    } else if (steps) {
      core_.step(core_lock);
    }
  } catch (const std::exception& error) {
    close(rank_.abort(error));
  }
  turn_holder_ = std::thread::id();
  lock.lock();
  has_work_ = core_.has_work();
  turn_start_.reset();
  ++turns_taken_;
  if (!has_work_ || !own_thread_ || stopped()) idle_.notify_all();
  return !closed_;
}

EngineDriver::Inbox EngineDriver::take_inbox() {
  figures_.waiting += static_cast<int>(inbox_.submissions.size());
  figures_.waiting_tokens += inbox_.tokens;
  return std::exchange(inbox_, {});
}

void EngineDriver::fail_with(const std::string& failure) {
  const std::scoped_lock core_lock(core_mutex_);
  const std::thread::id holder = turn_holder_.exchange(std::this_thread::get_id());
  close(failure);
  turn_holder_ = holder;
}

/// With no failure, the requests are cancelled. Only the first call counts.
void EngineDriver::close(const std::string& failure) {
  std::unique_lock lock(mutex_);
  if (closed_) return;
  failure_ = failure;
  Inbox inbox = take_inbox();
  lock.unlock();
  if (!failure.empty()) log_.write(LogLevel::error, "the engine has stopped: {}", failure);
  for (Submission& submission : inbox.submissions) core_.add(std::move(submission));
  core_.end_all(failure.empty() ? FinishReason::cancelled : FinishReason::error, failure);
  lock.lock();
  closed_ = true;
  wake_.notify_all();
  idle_.notify_all();
}

void EngineDriver::require_running() const {
  if (!stopped()) return;
  throw Error(ErrorCode::unavailable,
              "the engine has stopped" + (failure_.empty() ? "" : ": " + failure_));
}

void EngineDriver::require_no_callback(const char* call) const {
  if (std::this_thread::get_id() == turn_holder_) {
    reject("{} waits for the step to end, so a callback cannot call it", call);
  }
}

std::vector<RequestId> EngineDriver::submit(std::vector<Task> tasks, std::span<Request> requests) {
  std::vector<RequestId> ids;
  ids.reserve(tasks.size());
  const std::scoped_lock lock(mutex_);
  require_running();
  if (draining_) throw Error(ErrorCode::unavailable, "the engine is draining; use another one");
  if (max_queued_ > 0 && tasks.size() > max_queued_) {
    reject_field("prompt", "there are {} prompts, but --max-queued-requests is {}; send fewer",
                 tasks.size(), max_queued_);
  }
  const size_t queued = figures_.waiting + inbox_.submissions.size();
  if (max_queued_ > 0 && queued + tasks.size() > max_queued_) {
    throw Error(ErrorCode::overloaded,
                fmt::format("{} requests are waiting, and --max-queued-requests is {}; retry later",
                            queued, max_queued_));
  }
  for (size_t index = 0; index < tasks.size(); ++index) {
    Task& task = tasks[index];
    ids.push_back(task.id = ++last_id_);
    task.group = ids.front();
    if (!requests[index].on_output) outbox_.expect(task.id);
    inbox_.tokens += task.prompt.size() + task.encoder_input.size();
    inbox_.submissions.push_back({.task = std::make_shared<const Task>(std::move(task)),
                                  .on_output = std::move(requests[index].on_output),
                                  .arrival = Clock::now()});
  }
  wake_.notify_one();
  return ids;
}

void EngineDriver::cancel(RequestId request) {
  const std::scoped_lock lock(mutex_);
  if (!stopped()) inbox_.cancellations.push_back(request);
  wake_.notify_one();
}

void EngineDriver::set_paused(RequestId request, bool paused) {
  const std::scoped_lock lock(mutex_);
  if (stopped() || draining_) return;
  inbox_.errands.emplace_back([=, this](auto&) { core_.set_paused(request, paused); });
  wake_.notify_one();
}

void EngineDriver::drain() {
  require_no_callback("drain");
  std::unique_lock lock(mutex_);
  draining_ = true;
  inbox_.errands.emplace_back([this](auto&) { core_.resume_all(); });
  wake_.notify_one();
  const auto idle = [&] { return closed_ || (!has_work_ && !turn_start_ && inbox_.empty()); };
  while (!own_thread_ && !idle()) {
    lock.unlock();
    take_turn(true);
    lock.lock();
  }
  idle_.wait(lock, idle);
}

bool EngineDriver::step() {
  if (own_thread_)
    reject("this engine steps on its own thread; set own_thread to false to call step");
  require_no_callback("step");
  const bool goes_on = take_turn(true);
  const std::scoped_lock lock(mutex_);
  if (!goes_on) fail("the engine has stopped: {}", failure_);
  return has_work_ || !inbox_.empty();
}

/// Runs `errand` in the next turn, and gives its result. If it throws, the engine stops.
template <typename Errand>
auto EngineDriver::between_steps(const char* call, Errand errand) {
  require_no_callback(call);
  auto promise =
      std::make_shared<std::promise<std::invoke_result_t<Errand, std::unique_lock<std::mutex>&>>>();
  auto result = promise->get_future();
  {
    const std::scoped_lock lock(mutex_);
    require_running();
    inbox_.errands.emplace_back([promise = std::move(promise), errand](auto& core_lock) {
      promise->set_value(errand(core_lock));
    });
    wake_.notify_one();
  }
  if (!own_thread_) take_turn(false);
  try {
    // An errand that hangs neither keeps its promise nor breaks it.
    for (bool failed = false; !failed;) {
      failed = !stats().failure.empty();
      const auto status = result.wait_for(std::chrono::milliseconds(100));
      if (status == std::future_status::ready) return result.get();
    }
  } catch (const std::future_error&) {  // NOLINT(bugprone-empty-catch): reported below.
  }
  fail("the engine stopped during {}: {}", call, stats().failure);
}

std::optional<Request> EngineDriver::extract(RequestId request) {
  return between_steps("extract", [this, request](auto&) {
    std::optional<Request> remainder = core_.extract(request);
    outbox_.forget(request);
    return remainder;
  });
}

DeviceLimits EngineDriver::measure_limits() {
  return between_steps("measure_roofline", [this](auto& core_lock) {
    const DeviceLimits limits = unlocked(core_lock, [&] { return ranks_.measure_limits(); });
    ranks_.check();
    return limits;
  });
}

EngineStats EngineDriver::stats() const {
  const std::scoped_lock lock(mutex_);
  return {.running = figures_.running,
          .waiting = figures_.waiting + static_cast<int>(inbox_.submissions.size()),
          .used_blocks = figures_.used_blocks,
          .cached_blocks = figures_.cached_blocks,
          .free_blocks = figures_.free_blocks,
          .preemptions = figures_.preemptions,
          .step_seconds = turn_start_ ? seconds_between(*turn_start_, Clock::now()) : 0,
          .failure = failure_,
          .waiting_tokens = figures_.waiting_tokens + inbox_.tokens};
}

}  // namespace lockstep
