#include <pthread.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "core/fail.h"
#include "kvcache/event_publisher.h"
#include "runtime/engine/engine_impl.h"
#include "runtime/engine/request_checks.h"
#include "runtime/executor/model_proposer.h"

namespace lockstep {
namespace {

/// Metrics are open to all, so they do not tell where a model's folder is.
std::string name_in_metrics(const EngineOptions& options, const ModelInfo& info) {
  const std::filesystem::path path = std::filesystem::path(info.name).lexically_normal();
  if (!options.served_model_name.empty() || !path.is_absolute()) return info.name;
  return (path.has_filename() ? path : path.parent_path()).filename();
}

/// Otherwise every request that leaves the field out would be refused.
void check_default_sampling(const ModelInfo& info) {
  try {
    SamplingParams sampling = info.default_sampling;
    settle_sampling(sampling, info);
  } catch (const Error& error) {
    reject("with --override-generation-config, {}", error.what());
  }
}

CacheEventSink cache_event_sink(const EngineOptions& options, const Logger& log) {
  const KvEventsConfig config = KvEventsConfig::parse(options.kv_events_config);
  if (!config.enabled) return options.on_cache_events;
  return [publish = publish_cache_events(config, log),
          host = options.on_cache_events](std::span<const CacheEvent> events) {
    publish(events);
    if (host) host(events);
  };
}

/// For 16-bit weights. AVX2's were measured, on Zen 3, and the others are scaled from those.
DraftCosts device_costs(std::string_view instruction_set) {
  // On a GPU, a step with drafts is neither replayed nor planned ahead.
  if (instruction_set.empty()) return {.row = 0.01, .step = 0.5};
  if (instruction_set.starts_with("amx")) return {.row = 0.1};
  if (instruction_set.starts_with("avx512"))
    return {.row = 0.2, .streamed_rows = 8, .staging = 0.6};
  return {.row = 0.28, .streamed_rows = 4, .staging = 0.8};
}

/// Estimated from the model and not timed, so that the scheduler needs no clock.
DraftCosts draft_costs(const Worker& worker, const Roofline& work, bool has_experts) {
  DraftCosts costs = device_costs(worker.backend().traits().instruction_set);
  const double flops_per_byte =
      (work.layer_flops_per_token + work.logit_flops_per_row) / work.weight_bytes_per_step;
  costs.row = std::min(costs.row * flops_per_byte, 0.36);
  // Most of another token's experts are not those of the first.
  if (has_experts) costs.row = 0.5;
  // A draft that is accepted is computed again.
  if (worker.settings().cache.state_blocks > 0) costs.row = std::min(2 * costs.row, 0.7);
  // With a proposer, no step is planned ahead anyway.
  if (worker.settings().speculation.runs_model()) costs.step = 0;
  return costs;
}

}  // namespace

Engine::Impl::Impl(const EngineOptions& options)
    : executor(options, CacheGroups::by_window),
      grammars(executor.language().tokenizer, executor.info().vocab_size),
      log(options.log),
      max_queued(options.max_queued_requests),
      own_thread(options.own_thread),
      seed(options.seed),
      figures{.free_blocks = executor.info().num_blocks} {}

void Engine::Impl::start(const EngineOptions& options) {
  const ModelInfo& info = executor.info();
  if (!options.override_generation_config.empty()) check_default_sampling(info);
  const Worker& worker = executor.worker();
  const ExpertFigures* experts = executor.expert_figures();
  metrics.emplace(MetricsConfig{.prefix = options.metrics_prefix,
                                .model_name = name_in_metrics(options, info),
                                .block_size = info.block_size,
                                .num_blocks = info.num_blocks,
                                .max_model_len = info.max_model_len,
                                .rank_cache_bytes = worker.cache_bytes(),
                                .registry = options.registry,
                                .labels = options.metrics_labels,
                                .experts = experts ? static_cast<int>(experts->tokens.size()) : 0});
  // An encoder's input takes blocks, and none of the answer's context.
  const size_t prompt = info.encoder_decoder ? info.max_model_len : 1;
  const CacheLayout& cache = worker.settings().cache;
  if (lockstep::room_to_answer(prompt, admission()) < info.max_model_len - 1) {
    log.warn(
        "the cache holds {} tokens, too few for the context of {}; the longest requests are "
        "refused",
        cache.longest(int64_t{info.num_blocks} * cache.decoder_groups()), info.max_model_len);
  }
  if (worker.settings().speculation.runs_model()) {
    proposer = std::make_unique<ModelProposer>(
        worker.spec(), worker.settings(), worker.links().mesh.width,
        [this](const StepPlan& plan) { return executor.draft(plan); });
  }
  start_loras(options);
  const Roofline work = least_work();
  core.emplace(SchedulerConfig{.num_blocks = info.num_blocks,
                               .cache = cache,
                               .max_sequences = info.max_num_seqs,
                               .max_tokens = info.max_num_batched_tokens,
                               .prefix_caching = options.enable_prefix_caching,
                               .by_priority = options.scheduling_policy == "priority",
                               .keys_per_token =
                                   options.max_num_batched_tokens > 0
                                       ? 0
                                       : work.layer_flops_per_token / work.attention_flops_per_key,
                               .stages = worker.links().mesh.stages,
                               .max_loras = info.max_loras,
                               .host_blocks = worker.host_blocks(),
                               .speculation = worker.settings().speculation,
                               .draft_costs = draft_costs(worker, work, experts != nullptr)},
               EngineCore::Parts{.executor = executor,
                                 .metrics = *metrics,
                                 .output_queue = outputs,
                                 .tokenizer = executor.language().tokenizer.get(),
                                 .log = log,
                                 .on_cache_events = cache_event_sink(options, log),
                                 .on_figures =
                                     [this](const SchedulerFigures& latest) {
                                       const std::scoped_lock lock(mutex);
                                       figures = latest;
                                     },
                                 .work = work,
                                 .fingerprint = [this]() -> const std::string& {
                                   return executor.info().fingerprint;
                                 },
                                 .proposer = proposer.get()});
  if (own_thread) thread_ = std::thread([this] { run(); });
}

bool Engine::Impl::stop() {
  std::unique_lock lock(mutex);
  if (!core || std::exchange(stopping, true)) return true;
  wake.notify_one();
  // The watchdog closes the engine if the turn hangs.
  idle.wait(lock, [&] { return !turn_start || closed; });
  const auto turn_is_over = [&] { return !turn_start; };
  if (!failure.empty() && !idle.wait_for(lock, kTimeToUnwind, turn_is_over)) {
    if (own_thread) thread_.detach();
    return false;
  }
  lock.unlock();
  if (thread_.joinable()) {
    thread_.join();
  } else {
    take_turn(false);
  }
  return true;
}

void Engine::Impl::run() {
  pthread_setname_np(pthread_self(), "lockstep-r0");
  do {
    std::unique_lock lock(mutex);
    wake.wait(lock, [&] { return has_work || stopped() || !inputs.empty(); });
  } while (take_turn(true));
}

/// Waits in line for the turn. False if the engine closes first, as it does when a turn hangs.
bool Engine::Impl::claim_turn() {
  std::unique_lock lock(mutex);
  const uint64_t ticket = turns_claimed_++;
  idle.wait(lock, [&] { return turns_taken_ == ticket || closed; });
  if (!closed) turn_start = Clock::now();
  return !closed;
}

bool Engine::Impl::take_turn(bool steps) {
  if (!claim_turn()) return false;
  std::unique_lock core_lock(core_mutex);
  turn_holder = std::this_thread::get_id();
  std::unique_lock lock(mutex);
  const bool goes_on = !stopped();
  InputQueue taken = goes_on ? take_inputs() : InputQueue();
  lock.unlock();
  try {
    for (Submission& submission : taken.submissions) core->add(std::move(submission));
    for (const RequestId request : taken.cancellations) core->cancel(request);
    for (const auto& call : taken.calls) call(core_lock);
    if (!goes_on) {
      close({});
    } else if (steps) {
      core->step(core_lock);
    }
  } catch (const std::exception& error) {
    close(executor.worker().abort(error));
  }
  turn_holder = std::thread::id();
  lock.lock();
  has_work = core->has_work();
  turn_start.reset();
  ++turns_taken_;
  if (!has_work || !own_thread || stopped()) idle.notify_all();
  return !closed;
}

Engine::Impl::InputQueue Engine::Impl::take_inputs() {
  figures.waiting += static_cast<int>(inputs.submissions.size());
  figures.waiting_tokens += inputs.tokens;
  return std::exchange(inputs, {});
}

void Engine::Impl::fail_with(const std::string& reason) {
  const std::scoped_lock core_lock(core_mutex);
  const std::thread::id holder = turn_holder.exchange(std::this_thread::get_id());
  close(reason);
  turn_holder = holder;
}

/// With no reason, the requests are cancelled. Only the first call counts.
void Engine::Impl::close(const std::string& reason) {
  std::unique_lock lock(mutex);
  if (closed) return;
  failure = reason;
  InputQueue taken = take_inputs();
  lock.unlock();
  if (!reason.empty()) log.write(LogLevel::error, "the engine has stopped: {}", reason);
  for (Submission& submission : taken.submissions) core->add(std::move(submission));
  core->end_all(reason.empty() ? FinishReason::cancelled : FinishReason::error, reason);
  lock.lock();
  closed = true;
  wake.notify_all();
  idle.notify_all();
}

}  // namespace lockstep
