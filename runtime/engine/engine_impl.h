#pragma once

#include <lockstep/engine.h>

#include <atomic>
#include <condition_variable>
#include <functional>
#include <future>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "core/fail.h"
#include "runtime/engine/admission.h"
#include "runtime/engine/engine_core.h"
#include "runtime/executor/tensor_parallel_executor.h"

namespace lockstep {

class LoraRegistry;

/// An engine's state. Calls come from any thread and are queued, in engine.cc. The core takes them
/// in turns, in engine_loop.cc: on a thread of its own, or on whichever of the host's calls `step`.
class [[gnu::visibility("hidden")]] Engine::Impl {
 public:
  /// What has been asked for since the last turn.
  struct InputQueue {
    std::vector<Submission> submissions;
    uint64_t tokens = 0;  ///< In those submissions.
    std::vector<RequestId> cancellations;
    std::vector<std::function<void(std::unique_lock<std::mutex>& core_lock)>> calls;

    bool empty() const { return submissions.empty() && cancellations.empty() && calls.empty(); }
  };

  /// What keeps steps from running.
  struct Holds {
    bool paused = false;
    bool sleeping = false;
    bool lacks_weights = false;
  };
  using Control = std::function<void(std::unique_lock<std::mutex>& core_lock, Holds& holds)>;

  explicit Impl(const EngineOptions& options);
  ~Impl() { stop(); }

  /// On rank 0, makes the metrics and the core, and starts any thread.
  void start(const EngineOptions& options);
  /// Cancels what is unfinished, and waits for the thread. False if a turn is stuck in the ranks
  /// after a failure: then this object must never be destroyed, but it calls the host no more.
  bool stop();
  /// Ends every request with this error, from any thread, even while a turn hangs in the ranks.
  void fail_with(const std::string& reason);
  /// Takes in what was asked for, and may run a step. False once the engine has stopped.
  bool take_turn(bool steps);

  /// On rank 0, before any request.
  void start_loras(const EngineOptions& options);
  /// Throws unless adapters are enabled.
  LoraRegistry& require_loras() const;

  Admission admission();
  /// The model's arithmetic and memory traffic, without the machine's limits.
  Roofline least_work() const;
  /// For a call that only rank 0 takes.
  std::unique_lock<std::mutex> lock_as_leader();
  bool stopped() const { return stopping || !failure.empty(); }
  void require_running() const;
  void require_no_callback(const char* call) const;
  template <typename Call>
  auto between_steps(const char* name, Call call);

  // In engine_controls.cc.
  /// The host's controls take turns, each of which lasts as long as the result.
  std::unique_lock<std::mutex> take_control(const char* call);
  void require_weights() const;
  /// Stops the steps, until the next `control`.
  void halt(const char* call, PauseMode mode);
  /// Runs `work` with no step in flight. Steps then go on, unless something holds them. An
  /// `AgreedError` is thrown here, and the engine lives on.
  void control(const char* call, Control work);
  void hold(Holds next);
  void call_workers(std::unique_lock<std::mutex>& core_lock, const CallWorkers& call);
  /// `stage` has the ranks check the update. `param` is blamed for what they find.
  void update_weights(const char* call, const char* param, Control stage);
  /// Lets every request run, or ends them all if none can.
  void release_for_drain();

  TensorParallelExecutor executor;
  GrammarCompiler grammars;
  OutputQueue outputs;
  std::optional<Metrics> metrics;
  std::unique_ptr<Proposer> proposer;  ///< Where a model drafts.
  std::shared_ptr<LoraRegistry> loras;
  const Logger log;
  const size_t max_queued;
  const bool own_thread;
  const std::optional<uint64_t> seed;
  std::atomic<uint64_t> seeds_given = 0;

  // The locks are taken in this order.
  std::mutex control_mutex;
  std::atomic<std::thread::id> turn_holder;
  std::mutex core_mutex;
  std::optional<EngineCore> core;
  /// The whole model's caches, once one has moved. Only a turn uses it.
  std::vector<CacheNeed> whole_caches;

  std::mutex mutex;
  std::condition_variable wake;
  std::condition_variable idle;
  InputQueue inputs;
  RequestId last_id = 0;
  SchedulerFigures figures;
  std::optional<Clock::time_point> turn_start;  ///< Whoever sets it has the turn.
  bool has_work = false;                        ///< Whether the core had any after the last turn.
  Holds holds;                                  ///< It changes only under `control_mutex` too.
  bool draining = false;
  bool stopping = false;
  bool closed = false;  ///< Every request has had its last output.
  std::string failure;

 private:
  void run();
  bool claim_turn();
  InputQueue take_inputs();
  void close(const std::string& reason);

  uint64_t turns_claimed_ = 0;
  uint64_t turns_taken_ = 0;
  std::thread thread_;
};

/// Runs `call` in the next turn, and gives its result. If it throws, the engine stops.
template <typename Call>
auto Engine::Impl::between_steps(const char* name, Call call) {
  require_no_callback(name);
  auto promise =
      std::make_shared<std::promise<std::invoke_result_t<Call, std::unique_lock<std::mutex>&>>>();
  auto result = promise->get_future();
  {
    const auto lock = lock_as_leader();
    require_running();
    inputs.calls.emplace_back([promise = std::move(promise), call = std::move(call)](
                                  auto& core_lock) { promise->set_value(call(core_lock)); });
    wake.notify_one();
  }
  if (!own_thread) take_turn(false);
  const auto known_failure = [this] {
    const std::scoped_lock lock(mutex);
    return failure;
  };
  try {
    // A call that hangs neither keeps its promise nor breaks it.
    for (bool failed = false; !failed;) {
      failed = !known_failure().empty();
      const auto status = result.wait_for(std::chrono::milliseconds(100));
      if (status == std::future_status::ready) return result.get();
    }
  } catch (const std::future_error&) {  // NOLINT(bugprone-empty-catch): reported below.
  }
  fail("the engine stopped during {}: {}", name, known_failure());
}

}  // namespace lockstep
