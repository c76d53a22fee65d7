#include <lockstep/engine.h>

#include <filesystem>
#include <tuple>

#include "core/fail.h"
#include "runtime/engine/admission.h"
#include "runtime/engine/engine_driver.h"
#include "runtime/executor/executor.h"
#include "runtime/models/model_weights.h"

namespace lockstep {
namespace {

/// All but the machine's limits.
Roofline work_of(const Rank& rank) {
  const ModelSpec& spec = rank.spec();
  const Settings& settings = rank.settings();
  // Of the model on one rank: what ranks compute or read twice over is not useful work.
  const ModelShape& shape = spec.decoder.shape;
  const ShardPlan whole = plan_shard(shape, 0, 1);
  const StackWeights stack = declare_stack(spec, spec.decoder, whole);
  const WeightSpec head = declare_vocabulary(spec, whole).embedding;
  uint64_t bytes = head.kept_bytes(settings.weights);
  for (const BlockWeights& block : stack.blocks) {
    bytes += block.in.kept_bytes(settings.weights) + block.out.kept_bytes(settings.weights);
  }
  const double per_head = 1.0 * spec.layer_count() * shape.head_dim;
  return {.layer_flops_per_token = 2.0 * stack.elements(),
          .logit_flops_per_row = 2.0 * head.kept_elements(),
          .attention_flops_per_key = 4 * per_head * shape.query_heads,
          .weight_bytes_per_step = static_cast<double>(bytes),
          .cache_bytes_per_key = 2 * per_head * shape.kv_heads * size_of(settings.cache_type)};
}

/// Metrics are open to all, so they do not tell where a model's folder is.
std::string name_in_metrics(const EngineOptions& options, const ModelInfo& info) {
  const std::filesystem::path path = std::filesystem::path(info.name).lexically_normal();
  if (!options.served_model_name.empty() || !path.is_absolute()) return info.name;
  return (path.has_filename() ? path : path.parent_path()).filename();
}

}  // namespace

class Engine::Impl {
 public:
  explicit Impl(const EngineOptions& options)
      : executor(options), grammars(executor.language().tokenizer, executor.info().vocab_size) {
    executor.finish_loading(options, [&] {
      make_metrics(options);
      start(options);
    });
    if (!executor.leads()) return;
    executor.ranks().notify([this](const std::string& failure) { driver->fail_with(failure); });
  }

  EngineDriver& leader() {
    executor.require_leader();
    return *driver;
  }

  Admission admission() {
    return {.model = executor.info(),
            .generation = executor.language().generation,
            .grammars = grammars,
            .has_tokenizer = executor.language().tokenizer != nullptr};
  }

  Executor executor;
  GrammarCompiler grammars;
  Outbox outbox;
  std::optional<Metrics> metrics;
  std::optional<EngineDriver> driver;

 private:
  void make_metrics(const EngineOptions& options) {
    const ModelInfo& info = executor.info();
    metrics.emplace(MetricsConfig{.prefix = options.metrics_prefix,
                                  .model_name = name_in_metrics(options, info),
                                  .block_size = info.block_size,
                                  .num_blocks = info.num_blocks,
                                  .max_model_len = info.max_model_len,
                                  .rank_cache_bytes = executor.rank().cache_bytes(),
                                  .registry = options.registry,
                                  .labels = options.metrics_labels});
  }

  void start(const EngineOptions& options) {
    const Logger log(options.log);
    const ModelInfo& info = executor.info();
    // An encoder's input takes blocks, and none of the answer's context.
    const size_t prompt = info.encoder_decoder ? info.max_model_len : 1;
    if (lockstep::room_to_answer(prompt, admission()) < info.max_model_len - 1) {
      log.warn(
          "the cache holds {} tokens, too few for the context of {}; the longest requests are "
          "refused",
          int64_t{info.num_blocks} * info.block_size, info.max_model_len);
    }
    const Roofline work = work_of(executor.rank());
    const double keys_per_token = work.layer_flops_per_token / work.attention_flops_per_key;
    driver.emplace(
        executor.rank(),
        SchedulerConfig{.num_blocks = info.num_blocks,
                        .block_size = info.block_size,
                        .max_sequences = info.max_num_seqs,
                        .max_tokens = info.max_num_batched_tokens,
                        .window = info.sliding_window,
                        .prefix_caching = options.enable_prefix_caching,
                        .by_priority = options.scheduling_policy == "priority",
                        .keys_per_token = options.max_num_batched_tokens > 0 ? 0 : keys_per_token},
        EngineCore::Parts{.ranks = executor.group(),
                          .metrics = *metrics,
                          .outbox = outbox,
                          .tokenizer = executor.language().tokenizer.get(),
                          .log = log,
                          .on_cache_events = options.on_cache_events},
        options);
  }
};

Engine::Engine(const EngineOptions& options) : impl_(std::make_unique<Impl>(options)) {}

Engine::~Engine() {
  // The last callbacks may still call this engine, so they run while all of it stands.
  if (!impl_->driver) return;
  if (impl_->driver->stop()) {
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
  const EngineDriver& driver = impl_->leader();
  if (prompt.empty()) return 0;
  return driver.cached_tokens(make_lookup(prompt, cache_salt, impl_->admission()));
}

RequestId Engine::submit(Request request) {
  std::vector<Request> one;
  one.push_back(std::move(request));
  return submit(std::move(one)).front();
}

std::vector<RequestId> Engine::submit(std::vector<Request> requests) {
  EngineDriver& driver = impl_->leader();
  const Admission admission = impl_->admission();
  std::vector<Task> tasks;
  tasks.reserve(requests.size());
  for (Request& request : requests) tasks.push_back(make_task(request, admission));
  return driver.submit(std::move(tasks), requests);
}

void Engine::cancel(RequestId request) { impl_->leader().cancel(request); }

void Engine::set_paused(RequestId request, bool paused) {
  impl_->leader().set_paused(request, paused);
}

void Engine::drain() { impl_->leader().drain(); }

std::vector<Output> Engine::poll(std::chrono::milliseconds timeout) {
  impl_->executor.require_leader();
  return impl_->outbox.take(std::nullopt, timeout);
}

std::vector<Output> Engine::poll(RequestId request, std::chrono::milliseconds timeout) {
  impl_->executor.require_leader();
  return impl_->outbox.take(request, timeout);
}

bool Engine::step() { return impl_->leader().step(); }

std::optional<Request> Engine::extract(RequestId request) {
  return impl_->leader().extract(request);
}

EngineStats Engine::stats() const { return impl_->leader().stats(); }

std::string Engine::metrics() const { return impl_->metrics ? impl_->metrics->render() : ""; }

Roofline Engine::measure_roofline() {
  const DeviceLimits limits = impl_->leader().measure_limits();
  Roofline roofline = work_of(impl_->executor.rank());
  roofline.peak_flops_per_second = limits.flops_per_second;
  roofline.peak_bytes_per_second = limits.bytes_per_second;
  return roofline;
}

}  // namespace lockstep
