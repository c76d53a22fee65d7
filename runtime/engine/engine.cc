#include <xxhash.h>

#include <set>
#include <tuple>
#include <utility>

#include "core/fail.h"
#include "runtime/engine/engine_impl.h"

namespace lockstep {

Admission Engine::Impl::admission() {
  return {.model = executor.info(),
          .cache = executor.worker().settings().cache,
          .generation = executor.language().generation,
          .grammars = grammars,
          .tokenizer = executor.language().tokenizer.get(),
          .loras = loras.get()};
}

Roofline Engine::Impl::least_work() const {
  // Of the model on one rank: what ranks compute or read twice over is not useful work.
  const Settings& settings = executor.worker().settings();
  const ModelShard whole(executor.worker().spec(), {.format = settings.weights});
  return {.layer_flops_per_token = whole.needs.flops_per_token,
          .logit_flops_per_row = whole.flops_per_logit_row,
          .attention_flops_per_key = whole.needs.flops_per_key,
          .weight_bytes_per_step = whole.needs.bytes_per_step,
          .cache_bytes_per_key = whole.needs.cached_per_key * size_of(settings.cache_type)};
}

std::unique_lock<std::mutex> Engine::Impl::lock_as_leader() {
  executor.require_leader();
  return std::unique_lock(mutex);
}

void Engine::Impl::require_running() const {
  if (!stopped()) return;
  throw Error(ErrorCode::unavailable,
              "the engine has stopped" + (failure.empty() ? "" : ": " + failure));
}

void Engine::Impl::require_no_callback(const char* call) const {
  if (std::this_thread::get_id() == turn_holder) {
    reject("{} waits for the step to end, so a callback cannot call it", call);
  }
}

Engine::Engine(const EngineOptions& options) : impl_(std::make_unique<Impl>(options)) {
  Impl& self = *impl_;
  self.executor.finish_loading([&] { self.start(options); });
  if (!self.executor.leads()) return;
  self.executor.ranks().notify([&self](const std::string& failure) { self.fail_with(failure); });
}

Engine::~Engine() {
  // The last callbacks may still call this engine, so they run while all of it stands.
  if (impl_->stop()) {
    impl_->executor.dismiss();
    return;
  }
  // A stuck thread may wake at any time, so it keeps all but what is the host's.
  impl_->executor.ranks().notify_nobody();
  impl_->metrics.reset();
  std::ignore = impl_.release();
}

void Engine::follow() { impl_->executor.follow(); }

const ModelInfo& Engine::info() const { return impl_->executor.info(); }

std::shared_ptr<const Tokenizer> Engine::tokenizer() const {
  return impl_->executor.language().tokenizer;
}

int Engine::room_to_answer(size_t prompt_tokens) const {
  return lockstep::room_to_answer(prompt_tokens, impl_->admission());
}

int Engine::cached_tokens(std::span<const TokenId> prompt, std::string_view cache_salt) const {
  return cached_tokens(prompt, cache_salt, {});
}

int Engine::cached_tokens(std::span<const TokenId> prompt, std::string_view cache_salt,
                          std::string_view lora_name) const {
  impl_->executor.require_leader();
  if (prompt.empty()) return 0;
  return impl_->core->cached_tokens(
      make_lookup(prompt, cache_salt, impl_->admission(), {.name = std::string(lora_name)}));
}

RequestId Engine::submit(Request request) {
  std::vector<Request> one;
  one.push_back(std::move(request));
  return submit(std::move(one)).front();
}

std::vector<RequestId> Engine::submit(std::vector<Request> requests) {
  Impl& self = *impl_;
  self.executor.require_leader();
  std::vector<Task> tasks;
  tasks.reserve(requests.size());
  std::set<std::string> reloaded;
  for (Request& request : requests) {
    if (self.seed && !request.sampling.seed) {
      const uint64_t number = self.seeds_given++;
      request.sampling.seed = XXH3_64bits_withSeed(&number, sizeof(number), *self.seed);
    }
    LoraRequest& lora = request.lora;
    lora.load_inplace = lora.load_inplace && reloaded.insert(lora.name).second;
    tasks.push_back(make_task(request, self.admission()));
  }
  std::vector<RequestId> ids;
  ids.reserve(tasks.size());

  const std::scoped_lock lock(self.mutex);
  self.require_running();
  if (self.draining) throw Error(ErrorCode::unavailable, "the engine is draining; use another one");
  self.require_weights();
  for (const Request& request : requests) {
    const std::string& own = self.executor.info().fingerprint;
    if (request.fingerprint.empty() || request.fingerprint == own) continue;
    throw Error(ErrorCode::unavailable,
                fmt::format("the request is for a model with another fingerprint than this "
                            "engine's, {}; use another engine, or leave it out",
                            own),
                "fingerprint");
  }
  if (self.max_queued > 0 && tasks.size() > self.max_queued) {
    reject_field("prompt", "there are {} prompts, but --max-queued-requests is {}; send fewer",
                 tasks.size(), self.max_queued);
  }
  const size_t queued = self.figures.waiting + self.inputs.submissions.size();
  if (self.max_queued > 0 && queued + tasks.size() > self.max_queued) {
    self.metrics->record_rejection();
    throw Error(ErrorCode::overloaded,
                fmt::format("{} requests are waiting, and --max-queued-requests is {}; retry later",
                            queued, self.max_queued));
  }
  for (size_t index = 0; index < tasks.size(); ++index) {
    Task& task = tasks[index];
    ids.push_back(task.id = ++self.last_id);
    task.group = ids.front();
    if (!requests[index].on_output) self.outputs.expect(task.id);
    self.inputs.tokens += task.prompt.size() + task.encoder_input.size();
    self.inputs.submissions.push_back({.task = std::make_shared<const Task>(std::move(task)),
                                       .on_output = std::move(requests[index].on_output),
                                       .arrival = Clock::now(),
                                       .fingerprint = std::move(requests[index].fingerprint)});
  }
  self.wake.notify_one();
  return ids;
}

void Engine::cancel(RequestId request) {
  const auto lock = impl_->lock_as_leader();
  if (!impl_->stopped()) impl_->inputs.cancellations.push_back(request);
  impl_->wake.notify_one();
}

void Engine::set_paused(RequestId request, bool paused) {
  Impl& self = *impl_;
  const auto lock = self.lock_as_leader();
  if (self.stopped() || self.draining) return;
  self.inputs.calls.emplace_back([=, &self](auto&) { self.core->set_paused(request, paused); });
  self.wake.notify_one();
}

void Engine::drain() {
  Impl& self = *impl_;
  self.require_no_callback("drain");
  auto lock = self.lock_as_leader();
  self.draining = true;
  // A control that is under way ends first, and no other begins.
  unlocked(lock, [&] { const std::scoped_lock control(self.control_mutex); });
  self.inputs.calls.emplace_back([&self](auto&) { self.release_for_drain(); });
  self.wake.notify_one();
  const auto done = [&] {
    return self.closed || (!self.has_work && !self.turn_start && self.inputs.empty());
  };
  while (!self.own_thread && !done()) unlocked(lock, [&] { self.take_turn(true); });
  self.idle.wait(lock, done);
}

std::vector<Output> Engine::poll(std::chrono::milliseconds timeout) {
  impl_->executor.require_leader();
  return impl_->outputs.take(std::nullopt, timeout);
}

std::vector<Output> Engine::poll(RequestId request, std::chrono::milliseconds timeout) {
  impl_->executor.require_leader();
  return impl_->outputs.take(request, timeout);
}

bool Engine::step() {
  Impl& self = *impl_;
  self.executor.require_leader();
  if (self.own_thread)
    reject("this engine steps on its own thread; set own_thread to false to call step");
  self.require_no_callback("step");
  const bool goes_on = self.take_turn(true);
  const std::scoped_lock lock(self.mutex);
  if (!goes_on) fail("the engine has stopped: {}", self.failure);
  return self.has_work || !self.inputs.empty();
}

std::optional<Request> Engine::extract(RequestId request) {
  return impl_->between_steps("extract", [&self = *impl_, request](auto&) {
    std::optional<Request> remainder = self.core->extract(request);
    self.outputs.forget(request);
    return remainder;
  });
}

EngineStats Engine::stats() const {
  const auto lock = impl_->lock_as_leader();
  const Impl& self = *impl_;
  return {.running = self.figures.running,
          .waiting = self.figures.waiting + static_cast<int>(self.inputs.submissions.size()),
          .used_blocks = self.figures.used_blocks,
          .cached_blocks = self.figures.cached_blocks,
          .free_blocks = self.figures.free_blocks,
          .preemptions = self.figures.preemptions,
          .step_seconds = self.turn_start ? seconds_between(*self.turn_start, Clock::now()) : 0,
          .failure = self.failure,
          .waiting_tokens = self.figures.waiting_tokens + self.inputs.tokens,
          .paused = self.holds.paused,
          .sleeping = self.holds.sleeping,
          .lacks_weights = self.holds.lacks_weights};
}

std::string Engine::metrics() const { return impl_->metrics ? impl_->metrics->render() : ""; }

Roofline Engine::measure_roofline() {
  TensorParallelExecutor& executor = impl_->executor;
  const DeviceLimits limits =
      impl_->between_steps("measure_roofline", [&executor](auto& core_lock) {
        const DeviceLimits measured = unlocked(core_lock, [&] {
          return executor.call_workers({"measure_limits"}, std::mem_fn(&Worker::measure_limits));
        });
        executor.check();
        return measured;
      });
  Roofline roofline = impl_->least_work();
  roofline.peak_flops_per_second = limits.flops_per_second;
  roofline.peak_bytes_per_second = limits.bytes_per_second;
  return roofline;
}

}  // namespace lockstep
