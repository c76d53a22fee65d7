#include "runtime/worker/settings.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>
#include <initializer_list>
#include <ranges>

#include "core/arithmetic.h"
#include "core/dtype.h"
#include "core/fail.h"
#include "kernels/lora_kernels.h"
#include "kvcache/event_publisher.h"
#include "runtime/models/model.h"
#include "runtime/models/overrides.h"
#include "runtime/models/stages.h"
#include "runtime/worker/device_name.h"

namespace lockstep {
namespace {

constexpr int kDefaultBlockSize = 16;
constexpr int kDefaultLoras = 8;
constexpr int kDefaultLoraRank = 16;
constexpr int kDefaultSequences = 256;
constexpr int kMostBlocks = 1 << 30;

void require_one_of(std::string_view flag, std::string_view value,
                    std::initializer_list<std::string_view> known) {
  if (std::ranges::count(known, value) == 0) {
    reject("{} is \"{}\"; use one of {}", flag, value, fmt::join(known.begin(), known.end(), ", "));
  }
}

void require_at_most(std::string_view flag, int value, int most) {
  if (value < 0 || value > most) reject("{} is {}; use a number from 1 to {}", flag, value, most);
}

DType type_named(std::string_view name) {
  if (name == "half") return DType::float16;
  if (name == "fp8") return DType::fp8_e4m3;
  for (const DType type : {DType::float16, DType::bfloat16, DType::fp8_e4m3, DType::fp8_e5m2}) {
    if (name == name_of(type)) return type;
  }
  return DType::float32;
}

/// The type that the weights are held in, unless the model's values may pass its range.
DType default_cache_type(const ModelSpec& spec, const BackendTraits& traits) {
  const bool fits_float16 = spec.stored_type == DType::float16 && !spec.overflows_float16;
  const bool may_saturate = traits.cache_type == DType::float16 &&
                            traits.activation_type != DType::float16 && !fits_float16;
  return may_saturate ? DType::bfloat16 : traits.cache_type;
}

DType choose_cache_type(const EngineOptions& options, const ModelSpec& spec,
                        const BackendTraits& traits) {
  if (options.kv_cache_dtype == "auto") return default_cache_type(spec, traits);
  const DType type = type_named(options.kv_cache_dtype);
  const DType computed = traits.activation_type;
  if (computed != DType::float32 && type != computed && size_of(type) > 1) {
    reject("--kv-cache-dtype is {}, but this device computes in {}; use auto or an FP8 type",
           name_of(type), name_of(computed));
  }
  return type;
}

int or_default(int value, int fallback) { return value > 0 ? value : fallback; }

/// The layout for a stage's caches, which start at the model's cache `first`. They take the groups
/// of their window in turn, since a stage's blocks are as large as its fullest group needs.
CacheLayout for_stage(const CacheLayout& whole, size_t first, std::span<const CacheNeed> needs) {
  CacheLayout layout = whole;
  layout.group_of.clear();
  std::vector<int> filled(whole.groups.size());
  for (size_t index = 0; index < needs.size(); ++index) {
    int group = whole.group_of[first + index];
    if (needs[index].state_size == 0) {
      for (int other = 0; other < std::ssize(filled); ++other) {
        const bool alike = whole.groups[other].window == whole.groups[group].window;
        if (alike && filled[other] < filled[group]) group = other;
      }
      ++filled[group];
    }
    layout.group_of.push_back(group);
  }
  return layout;
}

/// All stages share the groups, and so the block tables.
CacheLayout lay_out_cache(const ModelSpec& spec, Backend& backend, int ranks,
                          std::span<const Range> stages, size_t own_stage, int block_size,
                          int horizon, DType type) {
  const std::vector<CacheNeed> needs = ModelShard(spec, {0, ranks}).needs.caches;
  const CacheLayout whole = group_caches(needs, block_size, horizon);
  const bool has_state = std::ranges::max(needs, {}, &CacheNeed::state_size).state_size > 0;
  CacheLayout own;
  int state_blocks = 0;
  for (size_t stage = 0, first = 0; stage < stages.size(); ++stage) {
    const auto needs_of = [&](int rank) {
      return ModelShard(spec, {.rank = rank, .ranks = ranks, .layers = stages[stage]}).needs.caches;
    };
    const CacheLayout layout = stages.size() == 1 ? whole : for_stage(whole, first, needs_of(0));
    first += layout.group_of.size();
    // One table serves all ranks, though their states and their blocks differ in size.
    for (int rank = 0; has_state && rank < ranks; ++rank) {
      const BlockPool pool(backend, layout, needs_of(rank), type);
      state_blocks = std::max(state_blocks, pool.state_blocks());
    }
    if (stage == own_stage) own = layout;
  }
  own.state_blocks = state_blocks;
  return own;
}

SpeculativeConfig choose_speculation(const EngineOptions& options, const BackendTraits& traits,
                                     bool hosted) {
  const auto given = parse_speculative_config(options.speculative_config);
  if (hosted && given && given->method != DraftMethod::none) {
    reject("a Runner takes no speculative_config, since its host plans each step; use an Engine");
  }
  const bool same_bits = !traits.instruction_set.empty() || asks_for_same_bits(options);
  return given.value_or(same_bits && !hosted ? default_lookup() : SpeculativeConfig());
}

}  // namespace

size_t Settings::max_table_entries() const {
  const size_t whole = ceil_div(max_model_len, cache.block_size);
  size_t each = cache.groups.back().cross ? whole : 0;  // The encoder writes through a table too.
  for (const CacheGroup& group : cache.groups) {
    const size_t in_window = (group.window + max_batched_tokens) / cache.block_size + 2;
    each += group.window > 0 ? std::min(whole, in_window) : whole;
  }
  return max_sequences * (each + 2 * cache.state_blocks) + whole;
}

void check_options(const EngineOptions& options) {
  if (options.model.empty()) reject("no model is given; name a folder or a hub model");
  parse_device(options.device);
  parse_overrides(options.hf_overrides, "--hf-overrides");
  parse_overrides(options.override_generation_config, "--override-generation-config");
  KvEventsConfig::parse(options.kv_events_config);
  parse_speculative_config(options.speculative_config);
  asks_for_same_bits(options);
  require_one_of("--load-format", options.load_format, {"auto", "safetensors", "dummy"});
  require_one_of("--dtype", options.dtype,
                 {"auto", "bfloat16", "float16", "float32", "half", "float"});
  require_one_of("--kv-cache-dtype", options.kv_cache_dtype,
                 {"auto", "float32", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2"});
  if (!options.quantization.empty()) {
    require_one_of(
        "--quantization", options.quantization,
        {"int8", "int4", "fp8", "awq", "awq_marlin", "auto_awq", "compressed-tensors",
         "compressed_tensors", "fbgemm_fp8", "gptq", "gptq_marlin", "auto_gptq", "moe_wna16",
         "modelopt", "modelopt_fp4", "modelopt_mixed", "mxfp4", "gpt_oss_mxfp4"});
  }
  require_one_of("--scheduling-policy", options.scheduling_policy, {"fcfs", "priority"});
  require_one_of("--logprobs-mode", options.logprobs_mode, {"raw_logprobs", "processed_logprobs"});
  require_at_most("--tensor-parallel-size", options.tensor_parallel_size, 1024);
  require_at_most("--pipeline-parallel-size", options.pipeline_parallel_size, 1024);
  require_at_most("-pp times -tp", options.pipeline_parallel_size * options.tensor_parallel_size,
                  1024);
  require_at_most("--threads", options.threads, 1024);
  require_at_most("--num-blocks", options.num_blocks, kMostBlocks);
  if (options.max_model_len != -1)
    require_at_most("--max-model-len", options.max_model_len, 1 << 24);
  require_at_most("--max-num-seqs", options.max_num_seqs, 1 << 16);
  require_at_most("--max-num-batched-tokens", options.max_num_batched_tokens, 1 << 20);
  require_at_most("--max-queued-requests", options.max_queued_requests, 1 << 30);
  require_at_most("--max-loras", options.max_loras, 1024);
  require_at_most("--max-lora-rank", options.max_lora_rank, kMostLoraRank);
  if (options.block_size < 0 || options.block_size > 256 || options.block_size % 16 != 0) {
    reject("--block-size is {}; use a multiple of 16, up to 256", options.block_size);
  }
  const bool is_size = options.kv_offloading_size >= 0 && options.kv_offloading_size <= 1e6;
  if (!is_size) {
    reject("--kv-offloading-size is {}; give it in GiB, such as 16", options.kv_offloading_size);
  }
  if (options.kv_offloading_size > 0 && !options.enable_prefix_caching) {
    reject("--kv-offloading-size extends the prefix cache; leave out --no-enable-prefix-caching");
  }
  if (options.kv_offloading_size > 0 && options.enable_return_routed_experts) {
    reject(
        "--kv-offloading-size keeps no routed experts; leave out it or "
        "--enable-return-routed-experts");
  }
  const bool is_share = options.gpu_memory_utilization > 0 && options.gpu_memory_utilization <= 1;
  if (!is_share) {
    reject("--gpu-memory-utilization is {}; use a share above 0 and at most 1",
           options.gpu_memory_utilization);
  }
}

bool asks_for_same_bits(const EngineOptions& options) {
  const char* variable = std::getenv("VLLM_BATCH_INVARIANT");
  const std::string_view value = variable != nullptr && *variable != '\0' ? variable : "0";
  require_one_of("VLLM_BATCH_INVARIANT", value, {"0", "1"});
  return options.deterministic || value == "1";
}

Quantization choose_quantization(const EngineOptions& options, const ModelSpec& spec) {
  const std::string& name = options.quantization;
  if (name.empty() || (spec.scheme && std::ranges::count(spec.scheme->methods, name) > 0))
    return Quantization::none;
  if (spec.is_quantized()) {
    reject(
        "--quantization is {}, but the checkpoint is already quantised, as {}; leave the flag "
        "out, or use {}",
        name, spec.scheme->name(), spec.scheme->methods.front());
  }
  if (name == "int8") return Quantization::int8;
  if (name == "int4") return Quantization::int4;
  if (name == "fp8") return Quantization::fp8;
  reject(
      "--quantization is {}, but the checkpoint has no quantization_config that says so; use a "
      "checkpoint in that format, or int8, int4 or fp8",
      name);
}

std::string describe_formats(const Settings& settings) {
  const WeightFormat& format = settings.weights;
  std::string weights = format.name();
  if (format.scheme || format.quantization != Quantization::none)
    weights += fmt::format(" ({} {})", format.scheme ? "with" : "from", name_of(format.type));
  return fmt::format("{} weights, and a {} cache", weights, name_of(settings.cache_type));
}

DType choose_weight_type(const EngineOptions& options, const ModelSpec& spec, bool gpu,
                         const Logger& log) {
  const bool given = options.dtype != "auto";
  const DType type = given ? type_named(options.dtype) : spec.stored_type;
  const bool overflows = type == DType::float16 && spec.overflows_float16;
  if (!gpu || (type != DType::float32 && !overflows)) return type;
  if (given) {
    reject("--dtype {} {} on a GPU; use bfloat16, or --device cpu", name_of(type),
           overflows ? "overflows in this family" : "does not run");
  }
  log.info("the checkpoint is {}, and is held as bfloat16 on the GPU", name_of(type));
  return DType::bfloat16;
}

Settings choose_settings(const EngineOptions& options, const ModelSpec& spec, Backend& backend,
                         int ranks, CacheGroups groups, int stage) {
  if (groups == CacheGroups::one && options.pipeline_parallel_size > 1) {
    reject(
        "a Runner has no pipeline stages, since it runs one step at a time; use an Engine, or give "
        "the ranks to tensor_parallel_size");
  }
  const bool has_loras = options.enable_lora || !options.lora_modules.empty();
  if (groups == CacheGroups::one && has_loras)
    reject("a Runner applies no LoRA adapters; use an Engine, or leave out enable_lora");
  const std::vector<Range> stages = cut_into_stages(spec, options.pipeline_parallel_size);
  const BackendTraits& traits = backend.traits();
  if (options.max_model_len > spec.context && spec.context_is_a_limit) {
    reject("--max-model-len is {}, but the model's context is {} tokens; use at most that",
           options.max_model_len, spec.context);
  }
  const int length = or_default(options.max_model_len, spec.context);
  const int tokens = or_default(options.max_num_batched_tokens,
                                std::max(traits.default_batched_tokens, options.max_num_seqs));
  const DType cache_type = choose_cache_type(options, spec, traits);
  CacheLayout cache = lay_out_cache(spec, backend, ranks, stages, stage,
                                    or_default(options.block_size, kDefaultBlockSize),
                                    groups == CacheGroups::by_window ? length : 0, cache_type);
  if (groups == CacheGroups::one && cache.state_blocks > 0) {
    reject("{} keeps a recurrent state, which a Runner's block tables cannot hold; use an Engine",
           spec.family);
  }
  if (options.enable_return_routed_experts) {
    if (groups == CacheGroups::one)
      reject("a Runner returns no routed experts; use an Engine, or leave the option out");
    if (ModelShard(spec, {}).needs.routes == 0) {
      reject("--enable-return-routed-experts is given, but this {} has no experts; leave it out",
             spec.family);
    }
  }
  WeightFormat weights{traits.weight_type, choose_quantization(options, spec),
                       spec.is_quantized() ? spec.scheme : nullptr};
  return {.weights = std::move(weights),
          .cache_type = cache_type,
          .cache = std::move(cache),
          .max_model_len = length,
          .max_sequences = std::min(or_default(options.max_num_seqs, kDefaultSequences), tokens),
          .max_batched_tokens = tokens,
          .max_encoder_tokens = spec.encoder ? std::max(tokens, length) : 0,
          .replay = !options.enforce_eager,
          .hosted = groups == CacheGroups::one,
          .deterministic = traits.instruction_set.empty() && asks_for_same_bits(options),
          .layers = stages[stage],
          .max_loras = has_loras ? or_default(options.max_loras, kDefaultLoras) : 0,
          .max_lora_rank = has_loras ? or_default(options.max_lora_rank, kDefaultLoraRank) : 0,
          .speculation = choose_speculation(options, traits, groups == CacheGroups::one),
          .records_routes = options.enable_return_routed_experts};
}

int choose_num_blocks(const EngineOptions& options, const CacheLayout& cache, size_t block_bytes,
                      size_t spare_bytes) {
  const int most = kMostBlocks / cache.decoder_groups();
  require_at_most("--num-blocks", options.num_blocks, most);
  if (options.num_blocks > 0) return options.num_blocks;
  const size_t bytes_per_block = block_bytes * cache.decoder_groups();
  const uint64_t given = options.kv_cache_memory_bytes;
  const uint64_t bytes = given > 0 ? given : spare_bytes;
  const uint64_t state_bytes = block_bytes * cache.state_blocks;
  const uint64_t blocks = (bytes - std::min(bytes, state_bytes)) / bytes_per_block;
  if (blocks > 0) return static_cast<int>(std::min<uint64_t>(blocks, most));
  const std::string_view least = state_bytes > 0 ? "a recurrent state with one block" : "one block";
  if (given > 0) {
    reject("--kv-cache-memory-bytes is {}, but {} takes {} bytes; raise it", given, least,
           state_bytes + bytes_per_block);
  }
  reject(
      "the model does not fit: under --gpu-memory-utilization {}, {} bytes are left for the cache, "
      "and {} takes {}; raise it, use more ranks, or lower --max-num-batched-tokens",
      options.gpu_memory_utilization, spare_bytes, least, state_bytes + bytes_per_block);
}

int fit_model_len(const EngineOptions& options, const Settings& settings, int num_blocks) {
  if (options.max_model_len != -1) return settings.max_model_len;
  const CacheLayout& cache = settings.cache;
  const auto fits = [&](int length) {
    return cache.blocks_for(length, cache.groups.back().cross ? length : 0) <=
           int64_t{num_blocks} * cache.decoder_groups();
  };
  const auto lengths = std::views::iota(1, settings.max_model_len + 1);
  return std::max(1,
                  static_cast<int>(std::ranges::partition_point(lengths, fits) - lengths.begin()));
}

}  // namespace lockstep
