#include <lockstep/capacity.h>

#include <nlohmann/json.hpp>

#include "core/json.h"
#include "launch/cli/commands.h"

namespace lockstep::cli {
namespace {

int64_t cache_tokens(const Capacity& capacity) {
  return int64_t{capacity.num_blocks} * capacity.block_size;
}

std::string as_json(const Capacity& capacity) {
  Json ranks = Json::array();
  for (const RankCapacity& rank : capacity.ranks) {
    ranks.push_back({{"rank", ranks.size()},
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
                  {"ranks", ranks}}) +
         "\n";
}

std::string heads(int first, int count) {
  return count == 1 ? fmt::format("1 ({})", first)
                    : fmt::format("{} ({}-{})", count, first, first + count - 1);
}

std::string as_table(const Capacity& capacity) {
  constexpr std::string_view kRow =
      "{:>4}  {:>12}  {:>10}  {:>7}  {:>10}  {:>10}  {:>11}  {:>13}  {:>10}\n";
  std::string table = fmt::format("{}, with {} weights and a {} cache\n\n", capacity.architecture,
                                  capacity.dtype, capacity.kv_cache_dtype);
  table += fmt::format(kRow, "rank", "query heads", "KV heads", "MLP", "vocabulary", "weights",
                       "cache/token", "cache/context", "cache");
  int index = 0;
  for (const RankCapacity& rank : capacity.ranks) {
    table += fmt::format(kRow, index++, heads(rank.first_query_head, rank.query_heads),
                         heads(rank.first_kv_head, rank.kv_heads), rank.mlp_width, rank.vocab_rows,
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

}  // namespace

void plan(Session& session, EngineOptions engine, const PlanOptions& options) {
  engine = session.attach(std::move(engine));
  if (engine.tensor_parallel_size == 0) engine.tensor_parallel_size = session.processes();
  const Capacity capacity = plan_capacity(engine);
  print(options.json ? as_json(capacity) : as_table(capacity));
}

}  // namespace lockstep::cli
