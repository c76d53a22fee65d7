#include "runtime/c/models.h"

#include <lockstep/capacity.h>
#include <lockstep/mpi.h>
#include <lockstep/rendezvous.h>
#include <algorithm>

#include "core/fail.h"
#include "runtime/c/loras.h"
#include "runtime/c/requests.h"

// NOLINTNEXTLINE(readability-identifier-naming): the C API names it.
struct lockstep_job {
  std::shared_ptr<lockstep::Job> job;
};

namespace lockstep::c {
namespace {

static_assert(static_cast<int>(LogLevel::error) == LOCKSTEP_LOG_ERROR);

const lockstep_cache_event* describe(std::span<const CacheEvent> events, Store& store) {
  std::vector<lockstep_cache_event> list;
  for (const CacheEvent& event : events) {
    list.push_back({.size = sizeof(lockstep_cache_event),
                    .evicted = event.kind == CacheEvent::Kind::evicted,
                    .hash = event.hash,
                    .parent_hash = event.parent_hash,
                    .tokens = event.tokens.data(),
                    .token_count = event.tokens.size(),
                    .lora_name = store.text_or_null(event.lora_name)});
  }
  return store.list(std::move(list));
}

void add_callbacks(const lockstep_options& given, EngineOptions& options) {
  void* user = given.user;
  if (const auto call = given.on_log) {
    options.log = [=](LogLevel level, std::string_view message) {
      const Callback callback;
      call(static_cast<lockstep_log_level>(level), std::string(message).c_str(), user);
    };
  }
  if (const auto call = given.on_download) {
    options.progress = [=](std::string_view file, uint64_t done, uint64_t total) {
      call(std::string(file).c_str(), done, total, user);
    };
  }
  if (const auto call = given.on_cache_events) {
    options.on_cache_events = [=](std::span<const CacheEvent> events) {
      Store store;
      const Callback callback;
      if (!events.empty()) call(describe(events, store), user);
    };
  }
  if (const auto call = given.on_failure) {
    options.on_failure = [=](std::string_view reason) { call(std::string(reason).c_str(), user); };
  }
}

ChatParsers parsers_of(const lockstep_options& given) {
  return {text_or(given.tool_call_parser), text_or(given.reasoning_parser)};
}

lockstep_capacity describe(const Capacity& capacity, Store& store) {
  std::vector<lockstep_rank_capacity> ranks;
  ranks.reserve(capacity.ranks.size());
  for (const RankCapacity& rank : capacity.ranks) {
    ranks.push_back({.size = sizeof(lockstep_rank_capacity),
                     .first_query_head = rank.first_query_head,
                     .query_heads = rank.query_heads,
                     .first_kv_head = rank.first_kv_head,
                     .kv_heads = rank.kv_heads,
                     .mlp_width = rank.mlp_width,
                     .vocab_rows = rank.vocab_rows,
                     .weight_bytes = rank.weight_bytes,
                     .cache_bytes_per_token = rank.cache_bytes_per_token,
                     .cache_bytes = rank.cache_bytes,
                     .cache_bytes_per_context = rank.cache_bytes_per_context,
                     .state_bytes = rank.state_bytes});
  }
  return {.size = sizeof(lockstep_capacity),
          .architecture = store.text(capacity.architecture),
          .dtype = store.text(capacity.dtype),
          .kv_cache_dtype = store.text(capacity.kv_cache_dtype),
          .max_model_len = capacity.max_model_len,
          .block_size = capacity.block_size,
          .num_blocks = capacity.num_blocks,
          .ranks = store.list(std::move(ranks))};
}

}  // namespace

EngineOptions engine_options(const lockstep_options& given) {
  parsers_of(given).check();
  EngineOptions options;
  options.model = text_or(given.model);
  options.revision = text_or(given.revision);
  options.load_format = text_or(given.load_format, options.load_format);
  options.served_model_name = text_or(given.served_model_name);
  options.chat_template = text_or(given.chat_template);
  if (given.job != nullptr) options.job = given.job->job;
  options.device = text_or(given.device, options.device);
  options.dtype = text_or(given.dtype, options.dtype);
  options.kv_cache_dtype = text_or(given.kv_cache_dtype, options.kv_cache_dtype);
  options.quantization = text_or(given.quantization);
  options.tensor_parallel_size = given.tensor_parallel_size;
  options.pipeline_parallel_size =
      static_cast<int>(std::clamp<int64_t>(given.pipeline_parallel_size, INT32_MIN, INT32_MAX));
  options.threads = given.threads;
  options.step_timeout = given.step_timeout;
  options.block_size = given.block_size;
  options.num_blocks = given.num_blocks;
  if (const double share = given.gpu_memory_utilization; share != 0) {
    options.gpu_memory_utilization = share;
  }
  options.kv_cache_memory_bytes = given.kv_cache_memory_bytes;
  options.kv_offloading_size = given.kv_offloading_size;
  options.max_model_len = given.max_model_len;
  options.max_num_seqs = given.max_num_seqs;
  options.max_num_batched_tokens = given.max_num_batched_tokens;
  options.max_queued_requests = given.max_queued_requests;
  options.logprobs_mode = text_or(given.logprobs_mode, options.logprobs_mode);
  options.scheduling_policy = text_or(given.scheduling_policy, options.scheduling_policy);
  options.tokenizer = text_or(given.tokenizer);
  options.tokenizer_revision = text_or(given.tokenizer_revision);
  options.download_dir = text_or(given.download_dir);
  options.hf_overrides = text_or(given.hf_overrides);
  options.speculative_config = text_or(given.speculative_config);
  options.generation_config = text_or(given.generation_config, options.generation_config);
  options.override_generation_config = text_or(given.override_generation_config);
  if (given.seed != nullptr) options.seed = *given.seed;
  options.skip_tokenizer_init = given.skip_tokenizer_init;
  options.enforce_eager = given.enforce_eager;
  options.deterministic = given.deterministic;
  options.enable_sleep_mode = given.enable_sleep_mode;
  options.enable_return_routed_experts = given.enable_return_routed_experts;
  options.enable_prefix_caching = !given.no_prefix_caching;
  options.own_thread = !given.host_steps;
  options.metrics_prefix = text_or(given.metrics_prefix, options.metrics_prefix);
  for (const auto& [name, value] :
       view(given.metrics_labels, given.metrics_label_count, "metrics_labels")) {
    if (name == nullptr || value == nullptr) reject_null("a name or value in metrics_labels");
    options.metrics_labels[name] = value;
  }
  if (given.registry != nullptr) options.registry = given.registry->registry;
  options.kv_events_config = text_or(given.kv_events_config);
  options.enable_lora = given.enable_lora;
  options.max_loras = given.max_loras;
  options.max_lora_rank = given.max_lora_rank;
  check_array(given.lora_modules, given.lora_module_count, "lora_modules");
  for (size_t index = 0; index < given.lora_module_count; ++index)
    options.lora_modules.push_back(lora_request(given.lora_modules, "lora_modules", index));
  add_callbacks(given, options);
  return options;
}

LoadedModel::LoadedModel(const lockstep_options& options, const ModelInfo& info,
                         const std::shared_ptr<const Tokenizer>& tokenizer)
    : info_{.size = sizeof(lockstep_model_info),
            .name = store_.text(info.name),
            .device = store_.text(info.device),
            .fingerprint = store_.text(info.fingerprint),
            .ranks = info.ranks,
            .vocab_size = info.vocab_size,
            .hidden_size = info.hidden_size,
            .max_model_len = info.max_model_len,
            .max_num_seqs = info.max_num_seqs,
            .max_num_batched_tokens = info.max_num_batched_tokens,
            .block_size = info.block_size,
            .num_blocks = info.num_blocks,
            .sliding_window = info.sliding_window,
            .encoder_decoder = info.encoder_decoder,
            .has_chat_template = tokenizer && tokenizer->has_chat_template(),
            .decoder_start_token = info.decoder_start_token,
            .end_tokens = store_.array(info.end_tokens),
            .end_token_count = info.end_tokens.size(),
            .default_sampling = describe(info.default_sampling, store_),
            .short_context = static_cast<size_t>(info.short_context),
            .routed_layers = info.routed_layers,
            .experts_per_token = info.experts_per_token,
            .num_experts = info.num_experts} {
  if (tokenizer) tokenizer_ = {tokenizer, ChatFormat(tokenizer, parsers_of(options))};
}

const lockstep_model_info& LoadedModel::info(const ModelInfo& latest) const {
  if (latest.fingerprint == info_.fingerprint) return info_;
  const std::scoped_lock lock(mutex_);
  const auto [place, is_new] = updated_.try_emplace(latest.fingerprint, info_);
  if (is_new) place->second.fingerprint = place->first.c_str();
  return place->second;
}

const lockstep_tokenizer& LoadedModel::tokenizer() const {
  if (!tokenizer_) {
    reject("there is no tokenizer with skip_tokenizer_init, or on ranks other than 0; use tokens");
  }
  return *tokenizer_;
}

}  // namespace lockstep::c

using namespace lockstep;
using namespace lockstep::c;

lockstep_status lockstep_job_join(lockstep_job** job) {
  return guard([&] {
    auto& out = result(job, "job");
    out = new lockstep_job{Job::join()};
  });
}

lockstep_status lockstep_job_from_mpi(const void* comm, size_t bytes, lockstep_job** job) {
  return guard([&] {
    auto& out = result(job, "job");
    if (comm == nullptr) reject_null("comm");
    out = new lockstep_job{job_from_mpi(comm, bytes)};
  });
}

lockstep_status lockstep_job_from_fortran(int comm, lockstep_job** job) {
  return guard([&] {
    auto& out = result(job, "job");
    out = new lockstep_job{job_from_fortran(comm)};
  });
}

lockstep_status lockstep_job_join_at(int32_t rank, int32_t world_size, const char* master_addr,
                                     int32_t master_port, const char* token, double timeout,
                                     lockstep_job** job) {
  return guard([&] {
    auto& out = result(job, "job");
    if (master_addr == nullptr) reject_null("master_addr");
    out = new lockstep_job{join_job({.rank = rank,
                                     .world_size = world_size,
                                     .master_addr = master_addr,
                                     .master_port = master_port,
                                     .token = token ? token : "",
                                     .timeout = timeout})};
  });
}

lockstep_status lockstep_job_rank(const lockstep_job* job, int32_t* rank, int32_t* ranks) {
  return guard([&] {
    auto [own, all] = results(rank, "rank", ranks, "ranks");
    own = need(job, "job").job->rank();
    all = job->job->size();
  });
}

void lockstep_job_destroy(lockstep_job* job) { delete job; }

lockstep_status lockstep_plan_capacity(const lockstep_options* options,
                                       lockstep_capacity** capacity) {
  return guard([&] {
    auto& out = result(capacity, "capacity");
    Store store;
    const auto planned = describe(plan_capacity(engine_options(read(options, "options"))), store);
    out = hand_over(&planned, store);
  });
}

lockstep_status lockstep_prefix_hashes(const lockstep_token* tokens, size_t token_count,
                                       int32_t block_size, const char* cache_salt,
                                       uint64_t** hashes, size_t* hash_count) {
  return guard([&] {
    auto [out, count] = results(hashes, "hashes", hash_count, "hash_count");
    const auto found =
        prefix_hashes(view(tokens, token_count, "tokens"), block_size, text_or(cache_salt));
    out = hand_over(found);
    count = found.size();
  });
}
