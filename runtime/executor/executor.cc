#include "runtime/executor/executor.h"

#include <algorithm>

#include "core/fail.h"
#include "core/text/load_tokenizer.h"
#include "parallel/transport/agreement.h"
#include "runtime/executor/identity.h"

namespace lockstep {
namespace {

Language read_language(const EngineOptions& options, const std::filesystem::path& folder) {
  Language language{.generation = read_generation_config(folder, Logger(options.log))};
  LoadedTokenizer loaded;
  if (!options.skip_tokenizer_init) loaded = load_tokenizer(folder, options.chat_template);
  language.tokenizer = loaded.tokenizer;
  if (loaded.end_token) language.generation.end_tokens.push_back(*loaded.end_token);
  language.hash = hash_language(folder, loaded);
  return language;
}

void run_follower(const EngineOptions& options, const Links& links) {
  Rank rank(options, links);
  RankGroup(rank).follow();
}

bool spans_processes(const EngineOptions& options) {
  return options.job && options.job->size() > 1;
}

EngineOptions checked(const EngineOptions& options) {
  // Processes check theirs once they are joined, so that one's mistake does not strand the others.
  if (!spans_processes(options)) check_options(options);
  return options;
}

}  // namespace

Executor::Executor(const EngineOptions& options)
    : ranks_(checked(options), [options](const Links& links) { run_follower(options, links); }),
      rank_(std::make_unique<Rank>(options, ranks_.own(),
                                   [&](const std::filesystem::path& folder) {
                                     if (leads()) language_ = read_language(options, folder);
                                   })),
      group_(std::in_place, *rank_),
      info_(describe(options)) {
  finish_loading(options, [&] { fit_to_model(language_.generation, info_); });
  if (!leads()) return;
  info_.end_tokens = language_.generation.end_tokens;
  std::ranges::sort(info_.end_tokens);
  info_.end_tokens.erase(std::ranges::unique(info_.end_tokens).begin(), info_.end_tokens.end());
  if (info_.encoder_decoder) info_.decoder_start_token = *language_.generation.decoder_start;
  Logger(options.log)
      .info("{} on {} rank{} of {}: {} of {} blocks ({} tokens)", rank_->spec().family, info_.ranks,
            info_.ranks == 1 ? "" : "s", info_.device, describe_formats(rank_->settings()),
            info_.num_blocks, int64_t{info_.num_blocks} * info_.block_size);
}

Executor::~Executor() {
  dismiss();
  if (!ranks_.failed()) return;
  // Freeing a GPU's memory waits for its kernels, which may be what hangs.
  try {
    ranks_.spawn([rank = std::shared_ptr<Rank>(std::move(rank_))]() mutable { rank.reset(); });
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): then it was freed here.
  }
}

void Executor::dismiss() {
  group_.reset();
  ranks_.stop_watching();
}

ModelInfo Executor::describe(const EngineOptions& options) {
  const ModelSpec& spec = rank_->spec();
  const Settings& settings = rank_->settings();
  return {.name = options.served_model_name.empty() ? options.model : options.served_model_name,
          .device = rank_->backend().traits().description,
          .fingerprint = fingerprint_of(options, *rank_, language_.hash),
          .ranks = ranks_.own().control->size(),
          .vocab_size = spec.decoder.shape.vocab_size,
          .encoder_decoder = spec.encoder.has_value(),
          .max_model_len = settings.max_model_len,
          .max_num_seqs = settings.max_sequences,
          .block_size = settings.block_size,
          .num_blocks = rank_->worker().pool().num_blocks(),
          .default_sampling = language_.generation.sampling,
          .hidden_size = spec.hidden_size,
          .max_num_batched_tokens = settings.max_batched_tokens,
          .sliding_window = spec.window(),
          .short_context = spec.short_context(),
          .stamps = stamps_of(options, *rank_, language_.hash)};
}

void Executor::require_leader() const {
  if (!leads()) reject("only rank 0 takes requests; the other ranks call follow()");
}

void Executor::finish_loading(const EngineOptions& options, const std::function<void()>& work) {
  if (!spans_processes(options)) return work();
  try {
    together(*ranks_.own().control, [&] {
      if (leads()) work();
    });
  } catch (const AgreedError&) {
    if (!leads()) follow();  // Rank 0 is about to let it go.
    throw;
  }
}

void Executor::follow() {
  if (leads()) reject("rank 0 takes requests; only the other ranks call follow()");
  group_->follow();
  ranks_.stop_watching();
}

}  // namespace lockstep
