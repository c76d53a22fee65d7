#include "runtime/models/blocks/indexer.h"

#include <algorithm>
#include <limits>

#include "core/fail.h"

namespace lockstep {
namespace {

/// 64 MiB, which is also enough for one token in the longest context.
constexpr int64_t kMostScores = 1 << 24;

WeightSpec whole_matrix(std::string name, int outputs, int inputs) {
  return {.segments = {{std::move(name), outputs, {0, outputs}}},
          .inputs = inputs,
          .kept_inputs = {0, inputs}};
}

}  // namespace

IndexedBlock::IndexedBlock(const LatentAttentionSpec& spec, const BlockSite& site)
    : Block(site), spec_(spec) {
  needs_.caches.push_back({.kv_heads = 1, .head_dim = spec.key_dim(), .keys_only = true});
  if (!has_weights()) return;
  const IndexerSpec& indexer = spec.indexer;
  const int64_t tokens = site.shard.max_tokens;
  if (tokens * indexer.limit > std::numeric_limits<int32_t>::max()) {
    reject("index_topk is {}, which is too many for {} tokens; lower --max-num-batched-tokens",
           indexer.limit, tokens);
  }
  const std::string scope = site.full("self_attn.indexer.");
  const int width = indexer.heads * indexer.head_dim;
  query_ = declare(whole_matrix(scope + "wq_b", width, spec.query_rank));
  key_ = declare(whole_matrix(scope + "wk", indexer.head_dim, site.hidden_size));
  WeightSpec weights = whole_matrix(scope + "weights_proj", indexer.heads, site.hidden_size);
  weights.role = Role::plain;
  head_weights_ = declare(std::move(weights));
  needs_.weight_bytes += 2 * sizeof(float) * indexer.head_dim;

  queries_ = reserve(site.shard.activation_type, tokens, width);
  weights_ = reserve(DType::float32, tokens, indexer.heads);
  scores_ =
      reserve(DType::float32, 1, static_cast<int>(std::min(tokens * indexer.context, kMostScores)));
  needs_.carried_bytes = tokens * (sizeof(SequenceSpan) + indexer.limit * sizeof(int32_t));
  needs_.caches.push_back({.kv_heads = 1, .head_dim = indexer.head_dim, .keys_only = true});
  needs_.flops_per_key = 2.0 * width;
  needs_.cached_per_key = indexer.head_dim;
}

void IndexedBlock::load(const WeightLoader& loader) {
  if (!has_weights()) return;
  for (Linear* linear : {&query_, &key_, &head_weights_}) linear->load(loader);
  const std::string norm = site_.full("self_attn.indexer.k_norm");
  const int size = spec_.indexer.head_dim;
  key_norm_ = load_norm(loader, {}, norm, size);
  key_bias_ = loader.upload(loader.floats(norm + ".bias", {size}, {0, size}));
}

void IndexedBlock::choose_keys(const BlockStep& step, const Rows& normed, const Rows& query_latent,
                               AttendArgs& attention) const {
  const int limit = spec_.indexer.limit;
  if (has_weights()) cache_keys(step, normed);
  // Keeping every key gives the same bits as choosing them all.
  if (limit == 0 || attention.batch.max_key_len <= limit) return;
  auto* spans = reinterpret_cast<SequenceSpan*>(step.space.carried.get());
  auto* slots = reinterpret_cast<int32_t*>(spans + normed.count);
  if (has_weights()) {
    const Rows weights = weights_.first(step, normed.count);
    head_weights_.apply(step.backend, normed, weights);
    const Rows scores = scores_.first(step, 1);
    // The reference also scales the scores, which leaves their order as it is.
    step.backend.latents().choose_keys({.queries = make_queries(step, query_latent),
                                        .weights = weights,
                                        .cache = step.pool.view(site_.cache + 1),
                                        .batch = attention.batch,
                                        .limit = limit,
                                        .scores = static_cast<float*>(scores.data),
                                        .score_room = scores.width,
                                        .spans = spans,
                                        .slots = slots});
  }
  // All of the model's caches are in one group, and the latents fill their slabs.
  attention.cache = by_slot(attention.cache);
  attention.batch = chosen_batch(spans, slots, normed.count, limit);
}

void IndexedBlock::cache_keys(const BlockStep& step, const Rows& normed) const {
  const int cache = site_.cache + 1;
  step.backend.latents().prepare_heads(
      {.in = {key_.apply(step.backend, normed, step.space.expanded)},
       .normed = spec_.indexer.head_dim,
       .weight = key_norm_.get(),
       .bias = key_bias_.get(),
       .epsilon = kLatentEpsilon,
       .angles = step.space.angles.front().first(normed.count),
       .adjacent = spec_.indexer.adjacent_pairs,
       .slots = step.input.groups[step.pool.group_of(cache)].slots,
       .cache = step.pool.view(cache)});
}

Rows IndexedBlock::make_queries(const BlockStep& step, const Rows& query_latent) const {
  const int size = spec_.indexer.head_dim;
  const Rows projected = query_.apply(step.backend, query_latent, step.space.expanded);
  const Rows queries = queries_.first(step, projected.count);
  step.backend.latents().prepare_heads({.in = {columns(projected, 0, size), size},
                                        .heads = spec_.indexer.heads,
                                        .angles = step.space.angles.front().first(queries.count),
                                        .adjacent = spec_.indexer.adjacent_pairs,
                                        .out = {columns(queries, 0, size), size}});
  return queries;
}

}  // namespace lockstep
