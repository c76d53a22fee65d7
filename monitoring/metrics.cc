#include "monitoring/metrics.h"

#include <prometheus/text_serializer.h>

#include <algorithm>
#include <mutex>
#include <numeric>
#include <vector>

#include "monitoring/catalog.h"

namespace lockstep {
namespace {

using prometheus::Counter;
using prometheus::Gauge;
using prometheus::Histogram;
using Buckets = Histogram::BucketBoundaries;

// Each list of buckets holds all of vLLM's bounds, so that objectives written for it carry over.
// Those in seconds add finer ones at the low end, where vLLM's first bucket would take everything.

Buckets first_token_buckets() {
  return {0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.35, 0.5,
          0.75,  1,      1.5,   2.5,  5,    7.5,  10,   20,   40,  80,   160,  640,  2560};
}

Buckets token_gap_buckets() {
  return {0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2,
          0.3,   0.4,    0.5,   0.75,   1,    2.5,   5,     7.5,   10,   20,    40,  80};
}

Buckets request_time_buckets() {
  return {0.001, 0.01, 0.03, 0.1, 0.3, 0.5, 0.8, 1,   1.5, 2,   2.5,  5,   10,
          15,    20,   30,   40,  50,  60,  120, 240, 480, 960, 1920, 7680};
}

Buckets step_token_buckets() {
  return {1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384};
}

/// 1, 2, 5, 10, 20 and so on, as far as `limit`.
Buckets length_buckets(int limit) {
  Buckets buckets;
  for (int64_t decade = 1; decade <= limit; decade *= 10) {
    for (const int64_t bound : {decade, 2 * decade, 5 * decade}) {
      if (bound <= limit) buckets.push_back(static_cast<double>(bound));
    }
  }
  return buckets;
}

void raise_to(Counter& counter, double total) { counter.Increment(total - counter.Value()); }

struct SchedulerMetrics {
  Catalog& catalog;
  Gauge& running = catalog.gauge("num_requests_running", "Requests in the running batch.");
  Gauge& waiting = catalog.gauge("num_requests_waiting", "Requests waiting to run.");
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

  Gauge& blocks(const char* state) const {
    return catalog.gauge("kv_cache_blocks",
                         "Blocks used by live requests, cached only for their prefix, or free.",
                         {{"state", state}});
  }
};

struct TokenMetrics {
  Catalog& catalog;
  Counter& prompt = catalog.counter("prompt_tokens_total", "Prompt tokens read, cached or not.");
  Counter& generated = catalog.counter("generation_tokens_total", "Tokens generated.");
  Histogram& first = catalog.histogram("time_to_first_token_seconds",
                                       "Time from a request's arrival to a choice's first token.",
                                       first_token_buckets());
  Histogram& gap = catalog.histogram("inter_token_latency_seconds",
                                     "Time between two tokens of a choice.", token_gap_buckets());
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
  RequestMetrics requests;
  std::map<std::string_view, Counter*> finished;
  Histogram& step_tokens;
  std::vector<RankMetrics> ranks;
  ExpertMetrics experts;
  /// Each metric is safe alone. This keeps those that are compared with each other in step.
  std::mutex snapshot;
};

Metrics::Metrics(const MetricsConfig& config) : families_(std::make_unique<Families>(config)) {
  record_scheduler({.free_blocks = config.num_blocks});
}

Metrics::~Metrics() = default;

void Metrics::record_scheduler(const SchedulerFigures& figures) {
  const int pool = figures.used_blocks + figures.cached_blocks + figures.free_blocks;
  const SchedulerMetrics& metrics = families_->scheduler;
  const std::scoped_lock lock(families_->snapshot);
  metrics.running.Set(figures.running);
  metrics.waiting.Set(figures.waiting);
  metrics.usage.Set(static_cast<double>(figures.used_blocks) / std::max(pool, 1));
  metrics.used.Set(figures.used_blocks);
  metrics.cached.Set(figures.cached_blocks);
  metrics.free.Set(figures.free_blocks);
  raise_to(metrics.queries, static_cast<double>(figures.prefix_queries));
  raise_to(metrics.hits, static_cast<double>(figures.prefix_hits));
  raise_to(metrics.preemptions, static_cast<double>(figures.preemptions));
  raise_to(metrics.evictions, static_cast<double>(figures.evictions));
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

void Metrics::record_prompt(int tokens) { families_->tokens.prompt.Increment(tokens); }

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
}

void Metrics::record_request(int max_generation_tokens) {
  families_->requests.longest.Observe(max_generation_tokens);
}

std::string Metrics::render() const {
  std::unique_lock lock(families_->snapshot);
  const auto collected = families_->catalog.collect();
  lock.unlock();
  return prometheus::TextSerializer().Serialize(collected);
}

}  // namespace lockstep
