#include <lockstep/capacity.h>

#include <algorithm>
#include <limits>

#include "core/checkpoint/hub.h"
#include "kernels/cpu/cpu_backend.h"
#include "runtime/models/families/registry.h"
#include "runtime/models/model.h"
#include "runtime/worker/device.h"
#include "runtime/worker/draft_choice.h"
#include "runtime/worker/lora_store.h"
#include "runtime/worker/settings.h"

namespace lockstep {
namespace {

Mesh mesh_of(const EngineOptions& options) {
  const int stages = std::max(options.pipeline_parallel_size, 1);
  if (options.tensor_parallel_size > 0) return {stages, options.tensor_parallel_size};
  return {stages, std::max((options.job ? options.job->size() : 1) / stages, 1)};
}

std::filesystem::path find_config(const EngineOptions& options) {
  return find_model({.model = options.model,
                     .revision = options.revision,
                     .weights = false,
                     .tokenizer = false,
                     .log = Logger(options.log),
                     .progress = options.progress,
                     .cache = options.download_dir});
}

/// With any model that drafts for it.
ModelSpec read_spec(const EngineOptions& options) {
  ModelSpec spec =
      read_model_spec(find_config(options), options.max_model_len, options.hf_overrides);
  const SpeculativeConfig config = given_speculation(options);
  std::filesystem::path folder;
  if (config.method == DraftMethod::draft_model)
    as_draft_model([&] { folder = find_config(draft_model_options(options)); });
  if (config.runs_model())
    spec.draft = std::make_shared<DraftSpec>(choose_draft(options, spec, folder, mesh_of(options)));
  return spec;
}

}  // namespace

Capacity plan_capacity(const EngineOptions& options) {
  check_options(options);
  const Logger log(options.log);
  const ModelSpec spec = read_spec(options);
  const DeviceModule* gpu = choose_module(options, log);
  const DType weight_type = choose_weight_type(options, spec, gpu != nullptr, log);
  const std::unique_ptr<Backend> backend = gpu ? gpu->make_backend({.weight_type = weight_type})
                                               : make_cpu_backend({.weight_type = weight_type});
  const Mesh mesh = mesh_of(options);
  const int ranks = mesh.ranks();
  std::vector<Settings> stages(mesh.stages);
  for (int stage = 0; stage < mesh.stages; ++stage) {
    stages[stage] =
        choose_settings(options, spec, *backend, mesh.width, CacheGroups::by_window, stage);
  }
  const Settings& settings = stages.back();
  const CacheLayout& cache = settings.cache;
  const uint64_t spare = backend->spare_bytes(options.gpu_memory_utilization / (gpu ? 1 : ranks));

  Capacity capacity{.architecture = spec.family,
                    .dtype = settings.weights.name(),
                    .kv_cache_dtype = std::string(name_of(settings.cache_type)),
                    .block_size = cache.block_size,
                    .num_blocks = std::numeric_limits<int>::max()};
  for (int rank = 0; rank < ranks; ++rank) {
    const int stage = mesh.stage_of(rank);
    const Range layers = stages[stage].layers;
    const ModelShard shard(spec,
                           {.rank = rank % mesh.width,
                            .ranks = mesh.width,
                            .format = settings.weights,
                            .layers = mesh.stages > 1 ? std::optional(layers) : std::nullopt});
    const Needs& needs = shard.needs;
    const size_t block_bytes =
        BlockPool(*backend, stages[stage].cache, needs.caches, settings.cache_type).block_bytes();
    const LoraLayout loras =
        lay_out_loras(spec, stages[stage], *backend, rank % mesh.width, mesh.width);
    const uint64_t weight_bytes =
        needs.weight_bytes +
        settings.max_loras * loras.slot_bytes(settings.max_lora_rank, weight_type);
    const uint64_t taken = gpu ? std::min(spare, weight_bytes + kGpuWorkingBytes) : 0;
    capacity.num_blocks = std::min(capacity.num_blocks,
                                   choose_num_blocks(options, cache, block_bytes, spare - taken));
    capacity.ranks.push_back(
        {.first_query_head = needs.query_heads.first,
         .query_heads = needs.query_heads.count,
         .first_kv_head = needs.kv_heads.first,
         .kv_heads = needs.kv_heads.count,
         .mlp_width = needs.mlp_width,
         .vocab_rows =
             shard.embeds || shard.predicts ? shard.vocabulary.embedding.kept_outputs() : 0,
         .weight_bytes = weight_bytes,
         .cache_bytes_per_token = block_bytes * cache.decoder_groups() / cache.block_size,
         .state_bytes = block_bytes * cache.state_blocks,
         .stage = stage,
         .first_layer = layers.first,
         .layers = layers.count});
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
