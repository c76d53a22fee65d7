#include <lockstep/capacity.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/fail.h"
#include "core/json.h"
#include "launch/cli/commands.h"

namespace lockstep::cli {
namespace {

int64_t cache_tokens(const Capacity& capacity) {
  return int64_t{capacity.num_blocks} * capacity.block_size;
}

int stages_of(const Capacity& capacity) { return capacity.ranks.front().stage + 1; }
int width_of(const Capacity& capacity) {
  return static_cast<int>(capacity.ranks.size()) / stages_of(capacity);
}

std::string as_json(const Capacity& capacity) {
  Json ranks = Json::array();
  for (const RankCapacity& rank : capacity.ranks) {
    ranks.push_back({{"rank", ranks.size()},
                     {"stage", rank.stage},
                     {"first_layer", rank.first_layer},
                     {"layers", rank.layers},
                     {"first_query_head", rank.first_query_head},
                     {"query_heads", rank.query_heads},
                     {"first_kv_head", rank.first_kv_head},
                     {"kv_heads", rank.kv_heads},
                     {"mlp_width", rank.mlp_width},
                     {"vocab_rows", rank.vocab_rows},
                     {"weight_bytes", rank.weight_bytes},
                     {"cache_bytes_per_token", rank.cache_bytes_per_token},
                     {"cache_bytes_per_context", rank.cache_bytes_per_context},
                     {"state_bytes", rank.state_bytes},
                     {"cache_bytes", rank.cache_bytes}});
  }
  return to_text({{"architecture", capacity.architecture},
                  {"dtype", capacity.dtype},
                  {"kv_cache_dtype", capacity.kv_cache_dtype},
                  {"max_model_len", capacity.max_model_len},
                  {"block_size", capacity.block_size},
                  {"num_blocks", capacity.num_blocks},
                  {"cache_tokens", cache_tokens(capacity)},
                  {"pipeline_parallel_size", stages_of(capacity)},
                  {"tensor_parallel_size", width_of(capacity)},
                  {"ranks", ranks}}) +
         "\n";
}

std::string run_of(int first, int count) {
  return count == 1 ? fmt::format("1 ({})", first)
                    : fmt::format("{} ({}-{})", count, first, first + count - 1);
}

std::string stage_table(const Capacity& capacity) {
  constexpr std::string_view kRow = "{:>5}  {:>12}  {:>12}\n";
  std::string table = fmt::format(kRow, "stage", "layers", "ranks");
  const int width = width_of(capacity);
  for (auto first = static_cast<int>(capacity.ranks.size()) - width; first >= 0; first -= width) {
    const RankCapacity& rank = capacity.ranks[first];
    table +=
        fmt::format(kRow, rank.stage, run_of(rank.first_layer, rank.layers), run_of(first, width));
  }
  return table + "\n";
}

std::string as_table(const Capacity& capacity) {
  constexpr std::string_view kRow =
      "{:>4}  {:>12}  {:>10}  {:>7}  {:>10}  {:>10}  {:>11}  {:>13}  {:>10}\n";
  std::string table = fmt::format("{}, with {} weights and a {} cache\n\n", capacity.architecture,
                                  capacity.dtype, capacity.kv_cache_dtype);
  if (stages_of(capacity) > 1) table += stage_table(capacity);
  table += fmt::format(kRow, "rank", "query heads", "KV heads", "MLP", "vocabulary", "weights",
                       "cache/token", "cache/context", "cache");
  int index = 0;
  for (const RankCapacity& rank : capacity.ranks) {
    table += fmt::format(kRow, index++, run_of(rank.first_query_head, rank.query_heads),
                         run_of(rank.first_kv_head, rank.kv_heads), rank.mlp_width, rank.vocab_rows,
                         in_bytes(rank.weight_bytes), in_bytes(rank.cache_bytes_per_token),
                         in_bytes(rank.cache_bytes_per_context), in_bytes(rank.cache_bytes));
  }
  const RankCapacity& first = capacity.ranks.front();
  if (first.state_bytes > 0) {
    table += fmt::format(
        "\nEach sequence has a recurrent state of {} on rank 0. All but the first take the room of "
        "{} tokens.",
        in_bytes(first.state_bytes), first.state_bytes / first.cache_bytes_per_token);
  }
  return table +
         fmt::format(
             "\nThe cache holds {} tokens, in {} blocks of {}: {:.1f} full contexts of {}.\n",
             cache_tokens(capacity), capacity.num_blocks, capacity.block_size,
             static_cast<double>(first.cache_bytes) /
                 static_cast<double>(first.cache_bytes_per_context),
             capacity.max_model_len);
}

/// The blocks that fit on every GPU beside its weights, or 0 if one full context does not.
int blocks_that_fit(const Capacity& capacity, uint64_t room) {
  uint64_t blocks = 1 << 24;
  for (const RankCapacity& rank : capacity.ranks) {
    const uint64_t taken = rank.weight_bytes + kGpuWorkingBytes;
    if (taken + rank.cache_bytes_per_context > room) return 0;
    const uint64_t block_bytes = rank.cache_bytes_per_token * capacity.block_size;
    blocks = std::clamp<uint64_t>((room - taken - rank.state_bytes) / block_bytes, 1, blocks);
  }
  return static_cast<int>(blocks);
}

/// A stage for each host, on as few hosts as hold the model, and then on as few GPUs.
void choose_layout(EngineOptions& engine, const PlanOptions& options) {
  if (engine.tensor_parallel_size > 0 || engine.pipeline_parallel_size > 0)
    reject("--gpu-size chooses -tp and -pp; leave those out, or it");
  if (engine.num_blocks > 0 || engine.kv_cache_memory_bytes > 0)
    reject("--gpu-size sizes the cache; leave out --num-blocks and --kv-cache-memory-bytes");
  const auto room = static_cast<uint64_t>(static_cast<double>(options.gpu_memory) *
                                          engine.gpu_memory_utilization);
  EngineOptions trial = engine;
  trial.num_blocks = 1;
  // `auto` would shrink the context to that one block.
  if (trial.max_model_len == -1) trial.max_model_len = 0;
  for (int stages = 1; stages <= options.hosts; ++stages) {
    for (int width = 1; width <= options.gpus_per_host; ++width) {
      trial.pipeline_parallel_size = stages;
      trial.tensor_parallel_size = width;
      int blocks = 0;
      try {
        blocks = blocks_that_fit(plan_capacity(trial), room);
      } catch (const Error& error) {
        if (stages * width == 1) throw;
        // The model cannot be cut so finely.
        if (width > 1) break;
        reject("the model does not fit on {} host(s), and cannot use more: {}", stages - 1,
               error.what());
      }
      trial.log = nullptr;  // It has said all that it will.
      if (blocks == 0) continue;
      engine.pipeline_parallel_size = stages;
      engine.tensor_parallel_size = width;
      engine.num_blocks = blocks;
      return;
    }
  }
  reject(
      "the model and one full context do not fit on {} host(s) with {} GPU(s) of {}; raise "
      "--hosts, lower --max-model-len, or use --quantization",
      options.hosts, options.gpus_per_host, in_bytes(options.gpu_memory));
}

std::string describe_layout(const Capacity& capacity, const PlanOptions& options) {
  const int stages = stages_of(capacity);
  const int width = width_of(capacity);
  return fmt::format(
      "Use -pp {} -tp {}, which takes {} GPU(s) on each of {} host(s). The hosts have room for {} "
      "such job(s).\n\n",
      stages, width, width, stages,
      int64_t{options.hosts / stages} * (options.gpus_per_host / width));
}

}  // namespace

void plan(Session& session, EngineOptions engine, const PlanOptions& options) {
  engine = session.attach(std::move(engine));
  if (options.gpu_memory > 0) choose_layout(engine, options);
  if (engine.tensor_parallel_size == 0) {
    engine.tensor_parallel_size =
        std::max(session.processes() / std::max(engine.pipeline_parallel_size, 1), 1);
  }
  const Capacity capacity = plan_capacity(engine);
  if (options.gpu_memory > 0 && !options.json) print(describe_layout(capacity, options));
  print(options.json ? as_json(capacity) : as_table(capacity));
}

}  // namespace lockstep::cli
