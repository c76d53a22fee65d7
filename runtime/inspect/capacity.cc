#include <lockstep/capacity.h>

#include <algorithm>
#include <limits>

#include "core/checkpoint/hub.h"
#include "kernels/cpu/cpu_backend.h"
#include "runtime/models/families/registry.h"
#include "runtime/models/model.h"
#include "runtime/worker/device.h"
#include "runtime/worker/settings.h"

namespace lockstep {
namespace {

/// An allowance for a GPU's activations, libraries and graphs, which only loading can measure.
constexpr uint64_t kGpuWorkingBytes = uint64_t{2} << 30;

int rank_count(const EngineOptions& options) {
  if (options.tensor_parallel_size > 0) return options.tensor_parallel_size;
  return options.job ? options.job->size() : 1;
}

}  // namespace

Capacity plan_capacity(const EngineOptions& options) {
  check_options(options);
  const Logger log(options.log);
  const ModelSpec spec = read_model_spec(find_model({.model = options.model,
                                                     .revision = options.revision,
                                                     .weights = false,
                                                     .tokenizer = false,
                                                     .log = log,
                                                     .progress = options.progress,
                                                     .cache = options.download_dir}),
                                         options.max_model_len, options.hf_overrides);
  const DeviceModule* gpu = choose_module(options, log);
  const DType weight_type = choose_weight_type(options, spec, gpu != nullptr, log);
  const std::unique_ptr<Backend> backend = gpu ? gpu->make_backend({.weight_type = weight_type})
                                               : make_cpu_backend({.weight_type = weight_type});
  const int ranks = rank_count(options);
  const Settings settings = choose_settings(options, spec, *backend, ranks, CacheGroups::by_window);
  const CacheLayout& cache = settings.cache;
  const uint64_t spare = backend->spare_bytes(options.gpu_memory_utilization / (gpu ? 1 : ranks));

  Capacity capacity{.architecture = spec.family,
                    .dtype = settings.weights.name(),
                    .kv_cache_dtype = std::string(name_of(settings.cache_type)),
                    .block_size = cache.block_size,
                    .num_blocks = std::numeric_limits<int>::max()};
  for (int rank = 0; rank < ranks; ++rank) {
    const ModelShard shard(spec, {rank, ranks, settings.weights});
    const Needs& needs = shard.needs;
    const size_t block_bytes =
        BlockPool(*backend, cache, needs.caches, settings.cache_type).block_bytes();
    const uint64_t taken = gpu ? std::min(spare, needs.weight_bytes + kGpuWorkingBytes) : 0;
    capacity.num_blocks = std::min(capacity.num_blocks,
                                   choose_num_blocks(options, cache, block_bytes, spare - taken));
    capacity.ranks.push_back(
        {.first_query_head = needs.query_heads.first,
         .query_heads = needs.query_heads.count,
         .first_kv_head = needs.kv_heads.first,
         .kv_heads = needs.kv_heads.count,
         .mlp_width = needs.mlp_width,
         .vocab_rows = shard.vocabulary.embedding.kept_outputs(),
         .weight_bytes = needs.weight_bytes,
         .cache_bytes_per_token = block_bytes * cache.decoder_groups() / cache.block_size,
         .state_bytes = block_bytes * cache.state_blocks});
  }
  const int length = capacity.max_model_len = fit_model_len(options, settings, capacity.num_blocks);
  for (RankCapacity& rank : capacity.ranks) {
    const uint64_t block_bytes =
        rank.cache_bytes_per_token * cache.block_size / cache.decoder_groups();
    rank.cache_bytes_per_context =
        block_bytes * cache.blocks_for(length, spec.encoder ? length : 0) + rank.state_bytes;
    rank.cache_bytes =
        rank.cache_bytes_per_token * capacity.block_size * capacity.num_blocks + rank.state_bytes;
  }
  return capacity;
}

}  // namespace lockstep
