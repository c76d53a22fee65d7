#include "runtime/executor/tensor_parallel_executor.h"

#include <algorithm>

#include "core/checkpoint/hub.h"
#include "core/fail.h"
#include "core/text/load_tokenizer.h"
#include "parallel/transport/agreement.h"
#include "runtime/executor/identity.h"
#include "runtime/models/draft_spec.h"
#include "runtime/worker/slow_callbacks.h"

namespace lockstep {
namespace {

std::filesystem::path find_tokenizer(const EngineOptions& options,
                                     const std::filesystem::path& model_folder) {
  if (options.skip_tokenizer_init || !has_own_tokenizer(options)) return model_folder;
  const std::string& name = options.tokenizer.empty() ? options.model : options.tokenizer;
  const bool as_model = name == options.model && options.tokenizer_revision.empty();
  try {
    return find_model({.model = name,
                       .revision = as_model ? options.revision : options.tokenizer_revision,
                       .weights = false,
                       .log = Logger(options.log),
                       .progress = options.progress,
                       .cache = options.download_dir,
                       .config = false});
  } catch (const Error& error) {
    throw Error(error.code(), fmt::format("--tokenizer: {}", error.what()));
  }
}

Language read_language(const EngineOptions& options, const std::filesystem::path& folder) {
  Language language{.generation = read_generation_config(folder, options)};
  const std::filesystem::path tokenizer_folder = find_tokenizer(options, folder);
  LoadedTokenizer loaded;
  if (!options.skip_tokenizer_init)
    loaded = load_tokenizer(tokenizer_folder, options.chat_template);
  language.tokenizer = loaded.tokenizer;
  if (loaded.end_token) language.generation.end_tokens.push_back(*loaded.end_token);
  language.hash = hash_language(options, folder, tokenizer_folder, loaded);
  return language;
}

EngineOptions checked(const EngineOptions& options) {
  // Processes check theirs once they are joined, so that one's mistake does not strand the others.
  if (!options.job || options.job->size() == 1) check_options(options);
  return options;
}

}  // namespace

TensorParallelExecutor::TensorParallelExecutor(const EngineOptions& options, CacheGroups groups)
    : ranks_(checked(options),
             [options, groups](const Links& links) {
               Worker worker(options, links, groups);
               OrderChannel orders(worker);
               follow_orders(worker, orders);
             }),
      worker_(std::make_unique<Worker>(options, ranks_.own(), groups,
                                       [&](const std::filesystem::path& folder) {
                                         if (!leads()) return;
                                         Vitals& vitals = *ranks_.own().vitals;
                                         language_ = read_language(
                                             allow_slow_callbacks(options, vitals), folder);
                                       })),
      orders_(std::in_place, *worker_),
      info_(describe(options)),
      stamped_{.dtype = options.dtype,
               .kv_cache_dtype = options.kv_cache_dtype,
               .deterministic = options.deterministic} {
  const Mesh mesh = ranks_.own().mesh;
  if (worker_->settings().records_routes) {
    const ModelShard whole(worker_->spec(), {});
    info_.routed_layers = static_cast<int>(whole.needs.experts.size());
    info_.experts_per_token = whole.needs.routes / info_.routed_layers;
    info_.num_experts = whole.needs.experts.front().counters.count;
  }
  if (leads() && mesh.stages > 1) pipeline_.emplace(*worker_, *orders_);
  finish_loading([&] { fit_to_model(language_.generation, info_); });
  if (!leads()) return;
  info_.end_tokens = language_.generation.end_tokens;
  std::ranges::sort(info_.end_tokens);
  info_.end_tokens.erase(std::ranges::unique(info_.end_tokens).begin(), info_.end_tokens.end());
  if (info_.encoder_decoder) info_.decoder_start_token = *language_.generation.decoder_start;
  Logger(options.log)
      .info("{} on {} rank{} of {}{}: {} of {} blocks ({} tokens)", worker_->spec().family,
            info_.ranks, info_.ranks == 1 ? "" : "s", info_.device,
            mesh.stages > 1 ? fmt::format(" in {} stages", mesh.stages) : "",
            describe_formats(worker_->settings()), info_.num_blocks,
            int64_t{info_.num_blocks} * info_.block_size);
  if (options.max_model_len == -1) {
    Logger(options.log).info("--max-model-len auto is {} tokens", info_.max_model_len);
  }
}

TensorParallelExecutor::~TensorParallelExecutor() {
  dismiss();
  if (!ranks_.failed()) return;
  // Freeing a GPU's memory waits for its kernels, which may be what hangs.
  try {
    ranks_.spawn(
        [worker = std::shared_ptr<Worker>(std::move(worker_))]() mutable { worker.reset(); });
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): then it was freed here.
  }
}

void TensorParallelExecutor::submit(const StepPlan& plan) {
  const Vitals::Stage stage = worker_->busy();
  if (pipeline_) return pipeline_->submit(plan);
  orders_->send(ExecuteModel{&plan});
  worker_->runner().submit(plan);
}

// The other ranks sample nothing, so they need no order for this.
void TensorParallelExecutor::submit_samples(const StepPlan& plan) {
  const Vitals::Stage stage = worker_->busy();
  worker_->runner().submit_samples(plan);
}

StepResult TensorParallelExecutor::wait() {
  const Vitals::Stage stage = worker_->busy();
  if (pipeline_) return pipeline_->wait();
  const StepResult result = worker_->runner().wait();
  orders_->figures[0] = worker_->runner().figures();
  return result;
}

StepResult TensorParallelExecutor::draft(const StepPlan& plan) {
  const Vitals::Stage stage = worker_->busy();
  if (!worker_->spec().draft->alone) orders_->send(ExecuteDraft{&plan});
  return worker_->runner().draft(plan);
}

void TensorParallelExecutor::dismiss() {
  pipeline_.reset();
  orders_.reset();
  ranks_.stop_watching();
}

ModelInfo TensorParallelExecutor::describe(const EngineOptions& options) const {
  const ModelSpec& spec = worker_->spec();
  const Settings& settings = worker_->settings();
  return {.name = options.served_model_name.empty() ? options.model : options.served_model_name,
          .device = worker_->backend().traits().description,
          .fingerprint = fingerprint_of(*worker_, language_.hash),
          .ranks = ranks_.own().control->size(),
          .vocab_size = spec.vocab_size,
          .encoder_decoder = spec.encoder.has_value(),
          .max_model_len = fit_model_len(options, settings, worker_->num_blocks()),
          .max_num_seqs = settings.max_sequences,
          .block_size = settings.cache.block_size,
          .num_blocks = worker_->num_blocks(),
          .default_sampling = language_.generation.sampling,
          .hidden_size = spec.hidden_size,
          .max_num_batched_tokens = settings.max_batched_tokens,
          .sliding_window = settings.cache.groups.front().window,
          .short_context = spec.short_context(),
          .stamps = stamps_of(options, *worker_, language_.hash),
          .takes_embeddings = !ModelShard(spec, {}).needs.token_ids,
          .state_blocks = ceil_div(settings.cache.state_blocks, settings.cache.decoder_groups()),
          .aliases = options.model_aliases,
          .processed_logprobs = options.logprobs_mode == "processed_logprobs",
          .max_loras = settings.max_loras,
          .max_lora_rank = settings.max_lora_rank};
}

void TensorParallelExecutor::describe_new_weights() {
  ModelInfo& next = later_infos_.emplace_back(info());
  next.fingerprint = fingerprint_of(*worker_, language_.hash);
  next.stamps = stamps_of(stamped_, *worker_, language_.hash);
  current_info_ = &next;
}

void TensorParallelExecutor::require_leader() const {
  if (!leads()) reject("only rank 0 takes requests; the other ranks call follow()");
}

void TensorParallelExecutor::finish_loading(const std::function<void()>& work) {
  if (ranks_.own().ranks_are_threads) return work();
  try {
    together(*ranks_.own().control, [&] {
      if (leads()) work();
    });
  } catch (const AgreedError&) {
    if (!leads()) follow();  // Rank 0 is about to let it go.
    throw;
  }
}

void TensorParallelExecutor::follow() {
  if (leads()) reject("rank 0 takes requests; only the other ranks call follow()");
  follow_orders(*worker_, *orders_);
  ranks_.stop_watching();
}

}  // namespace lockstep
