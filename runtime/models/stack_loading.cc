#include <cmath>

#include "runtime/models/position_bias.h"
#include "runtime/models/stack.h"

namespace lockstep {
namespace {

/// The scale of an FP8 cache, under the names that the quantisation tools give it; otherwise 1.
float cache_scale(const WeightLoader& loader, const std::string& scope, char kind) {
  for (const std::string& name :
       {fmt::format("{}.{}_scale", scope, kind), fmt::format("{0}.{1}_proj.{1}_scale", scope, kind),
        fmt::format("{}.{}_proj.output_scale", scope, kind), scope + ".kv_scale"}) {
    if (!loader.has(name)) continue;
    const float scale = loader.floats(name, {1}, {0, 1}).front();
    if (scale <= 0 || !std::isfinite(scale)) {
      reject("the checkpoint's {} is {}, but a scale must be above 0; correct it", name, scale);
    }
    return scale;
  }
  return 1;
}

}  // namespace

Stack::Stack(RankContext rank, const ModelSpec& model, const StackSpec& spec,
             const WeightLoader& loader, const Workspace& space)
    : rank_(rank),
      model_(model),
      spec_(spec),
      space_(space),
      shard_(plan_shard(spec.shape, rank.ranks.rank(), rank.ranks.size())) {
  const StackWeights weights = declare_stack(model, spec, shard_);
  for (const BlockWeights& block : weights.blocks) blocks_.push_back(load(loader, block));
  last_ = load(loader, weights.last);

  if (weights.positions) {
    positions_ = loader.matrix(*weights.positions);
    first_position_ = weights.positions->segments.front().kept.first - model.position_offset;
  }
  for (const RotarySpec& rotary : model.rotaries) {
    frequencies_.emplace_back(rank.backend, rotary.frequencies);
    short_frequencies_.emplace_back(rank.backend, rotary.short_frequencies);
  }
  const int heads = spec.shape.query_heads;
  if (model.alibi) alibi_slopes_ = {rank.backend, alibi_slopes(heads, shard_.query_heads)};
  if (const RelativeBiasSpec& bias = spec.relative_bias; !bias.name.empty()) {
    const auto own =
        loader.floats(bias.name + ".weight", {bias.buckets, heads}, shard_.query_heads);
    relative_bias_ = {rank.backend, relative_bias(bias, own, encodes())};
  }
}

DeviceVector Stack::load_norm(const WeightLoader& loader, const std::string& name, int size,
                              float gain) const {
  if (name.empty()) return {};
  std::vector<float> weight = loader.floats(name + ".weight", {size}, {0, size});
  for (float& value : weight) value = (model_.norm.plus_one ? value + 1 : value) * gain;
  return {rank_.backend, weight};
}

Stack::Join Stack::load(const WeightLoader& loader, const JoinWeights& weights) const {
  const int size = model_.hidden_size;
  const auto sum_of = [&](const std::vector<std::string>& names) {
    std::vector<float> sum(size);
    for (const std::string& name : names) {
      const std::vector<float> values = loader.floats(name, {size}, {0, size});
      for (int i = 0; i < size; ++i) sum[i] += values[i];
    }
    return names.empty() ? DeviceVector() : DeviceVector(rank_.backend, sum);
  };
  return {.adds = weights.adds,
          .replaces = weights.replaces,
          .bias = sum_of(weights.biases),
          .update_weight = load_norm(loader, weights.update_norm, size),
          .weight = load_norm(loader, weights.norm, size, weights.gain),
          .norm_bias = model_.norm.centred ? sum_of({weights.norm + ".bias"}) : DeviceVector()};
}

Stack::Block Stack::load(const WeightLoader& loader, const BlockWeights& weights) const {
  Block block{.kind = weights.kind,
              .layer = weights.layer,
              .in = {loader, weights.in},
              .out = {loader, weights.out, weights.summing},
              .query_norm = load_norm(loader, weights.query_norm, spec_.shape.head_dim),
              .key_norm = load_norm(loader, weights.key_norm, spec_.shape.head_dim)};
  for (const JoinWeights& join : weights.joins) block.joins.push_back(load(loader, join));
  if (weights.memory) block.memory.emplace(loader, *weights.memory);
  if (weights.kind != BlockKind::mlp) {
    block.key_scale = cache_scale(loader, weights.scope, 'k');
    block.value_scale = cache_scale(loader, weights.scope, 'v');
  }
  return block;
}

}  // namespace lockstep
