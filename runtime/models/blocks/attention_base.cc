#include "runtime/models/blocks/attention_base.h"

namespace lockstep {
namespace {

HeadTensor as_heads(const Rows& rows, int head_dim) {
  return {
      .data = rows.data, .dtype = rows.dtype, .row_stride = rows.stride, .head_stride = head_dim};
}

}  // namespace

AttentionBase::AttentionBase(const AttentionSpec& spec, const BlockSite& site)
    : Block(site),
      spec_(spec),
      heads_(shard_heads(spec.shape, site.shard.rank, site.shard.ranks)),
      out_(declare_adaptable(site.rows(of_queries(spec.out), spec.shape.head_dim))) {
  needs_.all_tokens = true;
  needs_.query_heads = heads_.query_heads;
  needs_.kv_heads = heads_.kv_heads;
  if (spec.reads_layer) {
    site_.cache =
        site.shard.first_cache + *spec.reads_layer - site.shard.layers.value_or(Range()).first;
  }
  if (spec.out_bias) out_bias_ = site.full(spec.out + ".bias");
}

Projection AttentionBase::of_queries(const std::string& name) const {
  const AttentionShape& shape = spec_.shape;
  return {name, shape.query_heads * shape.head_dim, heads_.query_heads.times(shape.head_dim)};
}

Projection AttentionBase::of_keys(const std::string& name) const {
  const AttentionShape& shape = spec_.shape;
  return {name, shape.kv_heads * shape.head_dim, heads_.kv_heads.times(shape.head_dim)};
}

void AttentionBase::declare_cache(CacheGroup positions) {
  needs_.caches.push_back({.positions = positions,
                           .kv_heads = heads_.kv_heads.count,
                           .head_dim = spec_.shape.head_dim,
                           .first_head = heads_.kv_heads.first});
}

void AttentionBase::load(const WeightLoader& loader) {
  out_.load(loader);
  const std::string scope =
      (spec_.reads_layer ? fmt::format("{}.{}.", site_.stack_prefix, *spec_.reads_layer)
                         : site_.prefix) +
      spec_.query.substr(0, spec_.query.rfind('.'));
  key_scale_ = load_cache_scale(loader, scope, 'k', spec_.shape.kv_heads);
  value_scale_ = load_cache_scale(loader, scope, 'v', spec_.shape.kv_heads);
}

CacheView AttentionBase::cache(const BlockStep& step) const {
  CacheView view = step.pool.view(site_.cache);
  if (size_of(view.dtype) == 1) {
    view.keys.scale = key_scale_;
    view.values.scale = value_scale_;
  }
  return view;
}

Rows AttentionBase::attend(const BlockStep& step, const Rows& queries, const CacheView& keys,
                           const ScoreOptions& score,
                           const std::optional<RotateAndCacheArgs>& rotation) const {
  const HeadLayout& heads = heads_.layout;
  const Rows attended = step.space.mixed.first(queries.count, heads.query_heads * heads.head_dim);
  const AttendArgs args{.query = as_heads(queries, heads.head_dim),
                        .cache = keys,
                        .heads = heads,
                        .batch = group(step).batch,
                        .score = score,
                        .out = as_heads(attended, heads.head_dim)};
  if (rotation && step.input.decode_kernels != nullptr) {
    step.input.decode_kernels->rotate_and_attend(*rotation, args);
  } else {
    if (rotation) step.backend.rotate_and_cache(*rotation);
    step.backend.attend(args);
  }
  return attended;
}

}  // namespace lockstep
