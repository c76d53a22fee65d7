#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace prometheus {
class Registry;
}

namespace lockstep {

struct MetricsConfig {
  std::string prefix;
  std::string model_name;
  int block_size = 0;
  int num_blocks = 0;
  int max_model_len = 0;
  std::span<const uint64_t> rank_cache_bytes;      ///< One for each rank.
  std::shared_ptr<prometheus::Registry> registry;  ///< A host's, or null.
  std::map<std::string, std::string> labels;
  int experts = 0;  ///< Routed ones, in a layer.
};

/// The scheduler at one moment. The counters are totals since the start.
struct SchedulerFigures {
  int running = 0;
  int waiting = 0;
  int used_blocks = 0;
  int cached_blocks = 0;
  int free_blocks = 0;
  uint64_t prefix_queries = 0;
  uint64_t prefix_hits = 0;
  uint64_t preemptions = 0;
  uint64_t evictions = 0;
  uint64_t waiting_tokens = 0;
  uint64_t drafts = 0;  ///< One for each sequence and step in which draft tokens were verified.
  uint64_t draft_tokens = 0;
  uint64_t accepted_tokens = 0;
  double host_usage = 0;          ///< The share of `--kv-offloading-size` that holds blocks.
  uint64_t offloaded_blocks = 0;  ///< These two count each cache group's blocks.
  uint64_t restored_blocks = 0;
  uint64_t host_hits = 0;  ///< A part of `prefix_hits`.
};

/// One rank's totals since the start.
struct RankFigures {
  double compute_seconds = 0;
  double collective_seconds = 0;
};

/// What the routed experts of all layers did in one step. It is empty for a model with none.
struct ExpertFigures {
  std::vector<double> tokens;  ///< By the expert's number.
  /// By rank. A token in a part of an expert counts as that part of one.
  std::vector<double> rank_tokens;
  double busiest_tokens = 0;  ///< Those of each layer's busiest rank, added up.
};

/// A choice that has finished. As in vLLM, each counts as a request of its own.
struct ChoiceFigures {
  int prompt_tokens = 0;
  int generation_tokens = 0;
  double queue_seconds = 0;    ///< From arrival to its first step.
  double prefill_seconds = 0;  ///< From there to its first token.
  double decode_seconds = 0;   ///< From there to its last.
  int cached_tokens = 0;
  int max_tokens = 0;
  int preemptions = 0;
};

/// The least that one step must do, over all ranks.
struct WorkFigures {
  double flops = 0;
  double read_bytes = 0;
  double written_bytes = 0;
};

/// One engine's metrics. One thread records, and any may render.
class Metrics {
 public:
  /// Throws if the prefix or a label is not a valid name, or if the registry has these series.
  explicit Metrics(const MetricsConfig& config);
  ~Metrics();

  void record_scheduler(const SchedulerFigures& figures);
  void record_step(int tokens, std::span<const RankFigures> ranks);
  void record_work(const WorkFigures& figures);
  void record_experts(const ExpertFigures& figures);
  /// Once for a request, at its first output.
  void record_prompt(int tokens, int cached_tokens);
  /// Once for each choice.
  void record_first_output(double seconds_since_arrival);
  /// A generated token. The gap is negative for a choice's first.
  void record_token(double seconds_since_previous);
  /// `reason` is "stop", "length", "abort" or "error".
  void record_finish(std::string_view reason);
  void record_choice(const ChoiceFigures& figures);
  /// A request whose choices have all finished.
  void record_request(int max_generation_tokens, int choices);
  /// A request that found the queue full. Any thread may call this.
  void record_rejection();
  /// A choice whose logits allowed no token.
  void record_corruption();
  void record_block_reuse(double seconds_unused);
  void record_block_eviction(double seconds_allocated, double seconds_unused);
  void record_cache_export(int tokens);
  void record_cache_import(int tokens);
  /// The level at which the engine sleeps, or 0 if it has all of its memory.
  void record_sleep(int level);

  /// Prometheus's text format. A scrape never sees half of one `record_scheduler`.
  std::string render() const;

 private:
  struct Families;
  std::unique_ptr<Families> families_;
};

}  // namespace lockstep
