#pragma once

#include <lockstep/cache_events.h>
#include <lockstep/job.h>
#include <lockstep/log.h>
#include <lockstep/lora.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace prometheus {
class Registry;
}

namespace lockstep {

/// How to load and run a model. Each field means what the command-line flag of its name does, and
/// 0 or an empty string leaves the choice to the engine.
struct EngineOptions {
  std::string model;  ///< A Hugging Face folder or hub name.
  std::string revision;
  std::string load_format = "auto";  ///< "dummy" makes up seeded weights.
  bool skip_tokenizer_init = false;
  std::string chat_template;  ///< A file that replaces the model's own template.
  std::string served_model_name;

  /// With a job of several processes, they are the ranks. Otherwise ranks are threads.
  std::shared_ptr<Job> job;
  int tensor_parallel_size = 0;
  std::string device = "auto";  ///< "cpu", "cuda", or "cuda:2,3" to name this process's GPUs.
  int threads = 0;
  bool enforce_eager = false;  ///< No CUDA graphs.
  std::string dtype = "auto";
  std::string kv_cache_dtype = "auto";
  std::string quantization;  ///< "int8", "int4", or the checkpoint's own method.

  int block_size = 0;
  int num_blocks = 0;
  double gpu_memory_utilization = 0.9;
  uint64_t kv_cache_memory_bytes = 0;
  bool enable_prefix_caching = true;

  int max_model_len = 0;  ///< -1 is the longest that the model and the cache allow.
  int max_num_seqs = 0;
  int max_num_batched_tokens = 0;
  int max_queued_requests = 0;  ///< 0 is no limit.

  std::string metrics_prefix = "lockstep_";
  LogSink log;
  ProgressSink progress;

  /// The seconds that a rank may go without progress before the engine fails. 0 means 300.
  double step_timeout = 0;
  /// If false, the engine starts no thread to run on, and the host calls `Engine::step`.
  bool own_thread = true;
  /// A prometheus-cpp registry of the host's, which holds the engine's metrics while it lives.
  std::shared_ptr<prometheus::Registry> registry;
  /// More labels for every metric. They tell apart engines that share a registry and a name.
  std::map<std::string, std::string> metrics_labels;
  CacheEventSink on_cache_events;
  /// Called once in each process if a rank fails, on a thread of the library's. It comes even while
  /// the thread in `follow` or `step` hangs. It must not destroy the engine.
  std::function<void(std::string_view reason)> on_failure;
  /// With "priority", a request of a lower `priority` also displaces running ones.
  std::string scheduling_policy = "fcfs";

  std::vector<std::string> model_aliases;  ///< The names after the first of `--served-model-name`.
  std::string tokenizer;                   ///< A folder or hub name, in place of the model's.
  std::string tokenizer_revision;
  std::string download_dir;  ///< In place of the hub's cache.
  std::string hf_overrides;  ///< A JSON object, which changes `config.json`.
  /// "vllm" drops the model's sampling defaults, and a folder gives its `generation_config.json`.
  std::string generation_config = "auto";
  std::string override_generation_config;  ///< A JSON object.
  std::optional<uint64_t>
      seed;  ///< Seeds the requests that have none, in the order that they come.

  /// On GPUs too, the same bits for any batch and rank count. So does `VLLM_BATCH_INVARIANT=1`.
  bool deterministic = false;
  /// Stages, each of which has some of the layers on `tensor_parallel_size` ranks.
  int pipeline_parallel_size = 0;
  /// "processed_logprobs" scores an answer's tokens after penalties, temperature and truncation.
  std::string logprobs_mode = "raw_logprobs";

  bool enable_lora = false;
  int max_loras = 0;      ///< The most adapters in one step. Any number may be loaded. 0 means 8.
  int max_lora_rank = 0;  ///< 0 means 16.
  std::vector<LoraRequest> lora_modules;  ///< Loaded at the start. They imply `enable_lora`.
  /// A JSON object that says where drafts come from. Left empty, they come from the request's own
  /// text wherever that changes no bit.
  std::string speculative_config;
  /// A JSON object, which has the cache events published over ZeroMQ.
  std::string kv_events_config;

  /// For programs that were written for vLLM. `Engine::sleep` works without it.
  bool enable_sleep_mode = false;
  /// Fills `Output::routed_experts`. The model must have experts.
  bool enable_return_routed_experts = false;
  /// The GiB of host memory, over all ranks, in which evicted blocks wait for a prefix hit.
  double kv_offloading_size = 0;
};

}  // namespace lockstep
