#include "monitoring/metrics.h"

#include <prometheus/text_serializer.h>

#include <algorithm>
#include <mutex>
#include <numeric>
#include <vector>

#include "monitoring/buckets.h"
#include "monitoring/catalog.h"

namespace lockstep {
namespace {

using prometheus::Counter;
using prometheus::Gauge;
using prometheus::Histogram;

void raise_to(Counter& counter, double total) { counter.Increment(total - counter.Value()); }

struct SchedulerMetrics {
  Catalog& catalog;
  Gauge& running = catalog.gauge("num_requests_running", "Requests in the running batch.");
  Gauge& waiting = catalog.gauge("num_requests_waiting", "Requests waiting to run.");
  Gauge& waiting_for_room = waiting_for("capacity");
  Gauge& deferred = waiting_for("deferred");
  Gauge& usage = catalog.gauge("kv_cache_usage_perc",
                               "Share of the cache's blocks that live requests hold, from 0 to 1.");
  Gauge& used = blocks("used");
  Gauge& cached = blocks("cached");
  Gauge& free = blocks("free");
  Counter& queries =
      catalog.counter("prefix_cache_queries_total", "Tokens looked up in the prefix cache.");
  Counter& hits = catalog.counter("prefix_cache_hits_total", "Tokens found in the prefix cache.");
  Counter& preemptions =
      catalog.counter("num_preemptions_total", "Times that a running request gave up its blocks.");
  Counter& evictions =
      catalog.counter("kv_cache_evictions_total", "Cached blocks dropped to make room.");
  Counter& drafts = catalog.counter("spec_decode_num_drafts_total",
                                    "Times that a step verified draft tokens of a choice.");
  Counter& draft_tokens =
      catalog.counter("spec_decode_num_draft_tokens_total", "Draft tokens that were verified.");
  Counter& accepted_tokens =
      catalog.counter("spec_decode_num_accepted_tokens_total", "Draft tokens that were accepted.");
  Counter& hits_on_device = hits_in("device");
  Counter& hits_on_host = hits_in("host");
  Gauge& host_usage = catalog.gauge(
      "kv_offload_usage_perc", "Share of --kv-offloading-size that holds blocks, from 0 to 1.");
  Counter& offloaded =
      catalog.counter("kv_offload_stored_blocks_total", "Evicted blocks that went to host memory.");
  Counter& restored =
      catalog.counter("kv_offload_loaded_blocks_total", "Blocks that came back from host memory.");
  Counter& exported =
      catalog.counter("kv_cache_exported_tokens_total", "Tokens whose cache was exported.");
  Counter& imported =
      catalog.counter("kv_cache_imported_tokens_total", "Tokens whose cache was imported.");
  Counter& rejections =
      catalog.counter("admission_rejections_total", "Requests refused since the queue was full.",
                      {{"reason", "max_num_queued_reqs"}});
  Histogram& block_life =
      catalog.histogram("kv_block_lifetime_seconds",
                        "Time from a block's allocation to its eviction.", block_time_buckets());
  Histogram& block_idle =
      catalog.histogram("kv_block_idle_before_evict_seconds",
                        "Time from a block's last use to its eviction.", block_time_buckets());
  Histogram& block_gap = catalog.histogram(
      "kv_block_reuse_gap_seconds", "Time between two uses of a block.", block_time_buckets());

  Counter& hits_in(const char* source) const {
    return catalog.counter("prompt_tokens_cached_by_source_total",
                           "Tokens found in the prefix cache, by where they were.",
                           {{"source", source}});
  }

  Gauge& waiting_for(const char* reason) const {
    return catalog.gauge("num_requests_waiting_by_reason", "Requests waiting to run, by reason.",
                         {{"reason", reason}});
  }

  Gauge& blocks(const char* state) const {
    return catalog.gauge("kv_cache_blocks",
                         "Blocks used by live requests, cached only for their prefix, or free.",
                         {{"state", state}});
  }
};

struct TokenMetrics {
  Catalog& catalog;
  Counter& prompt = catalog.counter("prompt_tokens_total", "Prompt tokens read, cached or not.");
  Counter& cached =
      catalog.counter("prompt_tokens_cached_total", "Prompt tokens that were cached.");
  Counter& from_compute = prompt_from("local_compute");
  Counter& from_cache = prompt_from("local_cache_hit");
  Counter& generated = catalog.counter("generation_tokens_total", "Tokens generated.");
  Histogram& first = catalog.histogram("time_to_first_token_seconds",
                                       "Time from a request's arrival to a choice's first token.",
                                       first_token_buckets());
  Histogram& gap = catalog.histogram("inter_token_latency_seconds",
                                     "Time between two tokens of a choice.", token_gap_buckets());

  Counter& prompt_from(const char* source) const {
    return catalog.counter("prompt_tokens_by_source_total", "Prompt tokens read, by source.",
                           {{"source", source}});
  }
};

struct WorkMetrics {
  Catalog& catalog;
  Counter& flops = catalog.counter("estimated_flops_per_gpu_total",
                                   "The least arithmetic that the steps needed, for each rank.");
  Counter& read = catalog.counter("estimated_read_bytes_per_gpu_total",
                                  "The least weights and cache that they read, for each rank.");
  Counter& written = catalog.counter("estimated_write_bytes_per_gpu_total",
                                     "The cache that they wrote, for each rank.");
};

struct RequestMetrics {
  Catalog& catalog;
  Buckets lengths;
  Histogram& total = catalog.histogram("e2e_request_latency_seconds",
                                       "Time from a request's arrival to a choice's last token.",
                                       request_time_buckets());
  Histogram& queue =
      catalog.histogram("request_queue_time_seconds",
                        "Time from a request's arrival to its first step.", request_time_buckets());
  Histogram& prefill = catalog.histogram(
      "request_prefill_time_seconds", "Time from a request's first step to a choice's first token.",
      request_time_buckets());
  Histogram& decode =
      catalog.histogram("request_decode_time_seconds",
                        "Time from a choice's first token to its last.", request_time_buckets());
  Histogram& per_token = catalog.histogram("request_time_per_output_token_seconds",
                                           "A choice's mean time for each token after its first.",
                                           token_gap_buckets());
  Histogram& prompt =
      catalog.histogram("request_prompt_tokens", "Tokens in a request's prompt.", lengths);
  Histogram& generated =
      catalog.histogram("request_generation_tokens", "Tokens generated for a choice.", lengths);
  Histogram& longest = catalog.histogram("request_max_num_generation_tokens",
                                         "Tokens in a request's longest choice.", lengths);
  Histogram& inference = catalog.histogram(
      "request_inference_time_seconds",
      "Time from a request's first step to a choice's last token.", request_time_buckets());
  Histogram& computed =
      catalog.histogram("request_prefill_kv_computed_tokens",
                        "Tokens of a request's prompt that were not cached.", lengths);
  Histogram& max_tokens = catalog.histogram("request_params_max_tokens",
                                            "The most tokens that a choice could have.", lengths);
  Histogram& choices =
      catalog.histogram("request_params_n", "A request's choices.", {1, 2, 5, 10, 20});
  Histogram& preemptions =
      catalog.histogram("request_num_preemptions", "Times that a choice gave up its blocks.",
                        {1, 2, 3, 4, 5, 10, 20});
  Counter& corrupted = catalog.counter(
      "corrupted_requests_total", "Choices whose logits were not finite, or allowed no token.");
};

struct RankMetrics {
  Counter& compute;
  Counter& collective;
};

std::vector<RankMetrics> declare_ranks(Catalog& catalog, std::span<const uint64_t> cache_bytes) {
  std::vector<RankMetrics> ranks;
  for (size_t rank = 0; rank < cache_bytes.size(); ++rank) {
    const prometheus::Labels labels{{"rank", std::to_string(rank)}};
    catalog.gauge("rank_kv_cache_bytes", "Size of a rank's cache pool.", labels)
        .Set(static_cast<double>(cache_bytes[rank]));
    ranks.push_back(
        {.compute = catalog.counter("rank_compute_seconds_total", "Time that a rank has computed.",
                                    labels),
         .collective = catalog.counter(
             "rank_collective_seconds_total",
             "Time that a rank has spent in collectives, including waits for others.", labels)});
  }
  return ranks;
}

struct ExpertMetrics {
  ExpertMetrics(Catalog& catalog, const MetricsConfig& config) {
    if (config.experts == 0) return;
    // With a label for the layer too, the largest models would have over 20,000 series.
    for (int expert = 0; expert < config.experts; ++expert) {
      tokens.push_back(&catalog.counter("expert_tokens_total",
                                        "Tokens routed to the experts of a number, in all layers.",
                                        {{"expert", std::to_string(expert)}}));
    }
    for (size_t rank = 0; rank < config.rank_cache_bytes.size(); ++rank) {
      rank_tokens.push_back(&catalog.counter(
          "rank_expert_tokens_total", "Tokens routed to a rank's experts, times its share of each.",
          {{"rank", std::to_string(rank)}}));
    }
    imbalance = &catalog.histogram(
        "expert_rank_imbalance",
        "In one step, the work in experts of each layer's busiest rank over that of the mean rank.",
        {1, 1.05, 1.1, 1.25, 1.5, 2, 3, 4, 8});
  }

  std::vector<Counter*> tokens;
  std::vector<Counter*> rank_tokens;
  Histogram* imbalance = nullptr;
};

void declare_cache_config(Catalog& catalog, const MetricsConfig& config) {
  catalog
      .gauge("cache_config_info", "The cache's shape, as labels.",
             {{"block_size", std::to_string(config.block_size)},
              {"num_gpu_blocks", std::to_string(config.num_blocks)}})
      .Set(1);
}

/// By level.
std::vector<Gauge*> declare_sleep_states(Catalog& catalog) {
  std::vector<Gauge*> states;
  for (const char* state : {"awake", "weights_offloaded", "discard_all"}) {
    states.push_back(&catalog.gauge("engine_sleep_state", "1 for the engine's state.",
                                    {{"sleep_state", state}}));
  }
  return states;
}

Histogram& declare_step_tokens(Catalog& catalog, std::string_view prefix) {
  // vLLM's name breaks the rule that only counters end in _total, so only its prefix gets it.
  return catalog.histogram(prefix == "vllm:" ? "iteration_tokens_total" : "iteration_tokens",
                           "Tokens computed in one step.", step_token_buckets());
}

}  // namespace

struct Metrics::Families {
  explicit Families(const MetricsConfig& config)
      : catalog(config),
        scheduler{catalog},
        tokens{catalog},
        work{catalog},
        requests{catalog, length_buckets(config.max_model_len)},
        step_tokens(declare_step_tokens(catalog, config.prefix)),
        ranks(declare_ranks(catalog, config.rank_cache_bytes)),
        experts(catalog, config) {
    declare_cache_config(catalog, config);
    // A series that first appears at 1 hides that event from rate().
    for (const char* reason : {"stop", "length", "abort", "error"}) {
      finished[reason] = &catalog.counter("request_success_total", "Choices finished, by reason.",
                                          {{"finished_reason", reason}});
    }
  }

  Catalog catalog;
  SchedulerMetrics scheduler;
  TokenMetrics tokens;
  WorkMetrics work;
  RequestMetrics requests;
  std::map<std::string_view, Counter*> finished;
  Histogram& step_tokens;
  std::vector<RankMetrics> ranks;
  ExpertMetrics experts;
  std::vector<Gauge*> sleep_states = declare_sleep_states(catalog);
  /// Each metric is safe alone. This keeps those that are compared with each other in step.
  std::mutex snapshot;
};

Metrics::Metrics(const MetricsConfig& config) : families_(std::make_unique<Families>(config)) {
  record_scheduler({.free_blocks = config.num_blocks});
  record_sleep(0);
}

Metrics::~Metrics() = default;

void Metrics::record_sleep(int level) {
  const std::scoped_lock lock(families_->snapshot);
  for (int each = 0; each < std::ssize(families_->sleep_states); ++each)
    families_->sleep_states[each]->Set(each == level ? 1 : 0);
}

void Metrics::record_scheduler(const SchedulerFigures& figures) {
  const int pool = figures.used_blocks + figures.cached_blocks + figures.free_blocks;
  const SchedulerMetrics& metrics = families_->scheduler;
  const std::scoped_lock lock(families_->snapshot);
  metrics.running.Set(figures.running);
  metrics.waiting.Set(figures.waiting);
  metrics.waiting_for_room.Set(figures.waiting);
  metrics.usage.Set(static_cast<double>(figures.used_blocks) / std::max(pool, 1));
  metrics.used.Set(figures.used_blocks);
  metrics.cached.Set(figures.cached_blocks);
  metrics.free.Set(figures.free_blocks);
  raise_to(metrics.queries, static_cast<double>(figures.prefix_queries));
  raise_to(metrics.hits, static_cast<double>(figures.prefix_hits));
  raise_to(metrics.hits_on_device, static_cast<double>(figures.prefix_hits - figures.host_hits));
  raise_to(metrics.hits_on_host, static_cast<double>(figures.host_hits));
  metrics.host_usage.Set(figures.host_usage);
  raise_to(metrics.offloaded, static_cast<double>(figures.offloaded_blocks));
  raise_to(metrics.restored, static_cast<double>(figures.restored_blocks));
  raise_to(metrics.preemptions, static_cast<double>(figures.preemptions));
  raise_to(metrics.evictions, static_cast<double>(figures.evictions));
  raise_to(metrics.drafts, static_cast<double>(figures.drafts));
  raise_to(metrics.draft_tokens, static_cast<double>(figures.draft_tokens));
  raise_to(metrics.accepted_tokens, static_cast<double>(figures.accepted_tokens));
}

void Metrics::record_step(int tokens, std::span<const RankFigures> ranks) {
  const std::scoped_lock lock(families_->snapshot);
  families_->step_tokens.Observe(tokens);
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const RankMetrics& metrics = families_->ranks.at(rank);
    raise_to(metrics.compute, ranks[rank].compute_seconds);
    raise_to(metrics.collective, ranks[rank].collective_seconds);
  }
}

void Metrics::record_work(const WorkFigures& figures) {
  const WorkMetrics& metrics = families_->work;
  const auto ranks = static_cast<double>(std::max<size_t>(families_->ranks.size(), 1));
  metrics.flops.Increment(figures.flops / ranks);
  metrics.read.Increment(figures.read_bytes / ranks);
  metrics.written.Increment(figures.written_bytes / ranks);
}

void Metrics::record_experts(const ExpertFigures& figures) {
  if (figures.busiest_tokens == 0) return;
  const ExpertMetrics& metrics = families_->experts;
  const std::scoped_lock lock(families_->snapshot);
  for (size_t expert = 0; expert < figures.tokens.size(); ++expert)
    metrics.tokens.at(expert)->Increment(figures.tokens[expert]);
  for (size_t rank = 0; rank < figures.rank_tokens.size(); ++rank)
    metrics.rank_tokens.at(rank)->Increment(figures.rank_tokens[rank]);
  const double all = std::accumulate(figures.tokens.begin(), figures.tokens.end(), 0.0);
  const auto ranks = static_cast<double>(figures.rank_tokens.size());
  metrics.imbalance->Observe(figures.busiest_tokens * ranks / all);
}

void Metrics::record_prompt(int tokens, int cached_tokens) {
  const TokenMetrics& metrics = families_->tokens;
  const int cached = std::min(cached_tokens, tokens);
  metrics.prompt.Increment(tokens);
  metrics.cached.Increment(cached);
  metrics.from_cache.Increment(cached);
  metrics.from_compute.Increment(tokens - cached);
}

void Metrics::record_first_output(double seconds_since_arrival) {
  families_->tokens.first.Observe(seconds_since_arrival);
}

void Metrics::record_token(double seconds_since_previous) {
  families_->tokens.generated.Increment();
  if (seconds_since_previous >= 0) families_->tokens.gap.Observe(seconds_since_previous);
}

void Metrics::record_finish(std::string_view reason) {
  families_->finished.at(reason)->Increment();
}

void Metrics::record_choice(const ChoiceFigures& figures) {
  const RequestMetrics& metrics = families_->requests;
  metrics.total.Observe(figures.queue_seconds + figures.prefill_seconds + figures.decode_seconds);
  metrics.queue.Observe(figures.queue_seconds);
  metrics.prefill.Observe(figures.prefill_seconds);
  metrics.decode.Observe(figures.decode_seconds);
  const int gaps = figures.generation_tokens - 1;
  metrics.per_token.Observe(gaps > 0 ? figures.decode_seconds / gaps : 0);
  metrics.prompt.Observe(figures.prompt_tokens);
  metrics.generated.Observe(figures.generation_tokens);
  metrics.inference.Observe(figures.prefill_seconds + figures.decode_seconds);
  metrics.computed.Observe(std::max(0, figures.prompt_tokens - figures.cached_tokens));
  metrics.max_tokens.Observe(figures.max_tokens);
  metrics.preemptions.Observe(figures.preemptions);
}

void Metrics::record_request(int max_generation_tokens, int choices) {
  families_->requests.longest.Observe(max_generation_tokens);
  families_->requests.choices.Observe(choices);
}

void Metrics::record_rejection() { families_->scheduler.rejections.Increment(); }
void Metrics::record_corruption() { families_->requests.corrupted.Increment(); }

void Metrics::record_block_reuse(double seconds_unused) {
  families_->scheduler.block_gap.Observe(seconds_unused);
}

void Metrics::record_block_eviction(double seconds_allocated, double seconds_unused) {
  families_->scheduler.block_life.Observe(seconds_allocated);
  families_->scheduler.block_idle.Observe(seconds_unused);
}

void Metrics::record_cache_export(int tokens) { families_->scheduler.exported.Increment(tokens); }
void Metrics::record_cache_import(int tokens) { families_->scheduler.imported.Increment(tokens); }

std::string Metrics::render() const {
  std::unique_lock lock(families_->snapshot);
  const auto collected = families_->catalog.collect();
  lock.unlock();
  return prometheus::TextSerializer().Serialize(collected);
}

}  // namespace lockstep
