#include "runtime/models/blocks/block.h"

#include <algorithm>
#include <cmath>

#include "core/fail.h"

namespace lockstep {

void Needs::add(const Needs& other) {
  weight_bytes += other.weight_bytes;
  caches.insert(caches.end(), other.caches.begin(), other.caches.end());
  expanded_width = std::max(expanded_width, other.expanded_width);
  mixed_width = std::max(mixed_width, other.mixed_width);
  scratch_bytes = std::max(scratch_bytes, other.scratch_bytes);
  carried_bytes = std::max(carried_bytes, other.carried_bytes);
  counters += other.counters;
  routes += other.routes;
  experts.insert(experts.end(), other.experts.begin(), other.experts.end());
  token_ids |= other.token_ids;
  adaptable.insert(adaptable.end(), other.adaptable.begin(), other.adaptable.end());
  query_heads = std::ranges::max(query_heads, other.query_heads, {}, &Range::count);
  kv_heads = std::ranges::max(kv_heads, other.kv_heads, {}, &Range::count);
  mlp_width = std::max(mlp_width, other.mlp_width);
  flops_per_token += other.flops_per_token;
  bytes_per_step += other.bytes_per_step;
  flops_per_key += other.flops_per_key;
  cached_per_key += other.cached_per_key;
}

WeightSpec BlockSite::columns(std::initializer_list<Projection> parts, bool bias) const {
  WeightSpec weight{.inputs = hidden_size,
                    .kept_inputs = {0, hidden_size},
                    .bias = bias,
                    .transposed = transposed};
  for (const Projection& part : parts) {
    if (part.name.empty()) continue;
    Segment segment{.name = full(part.name), .kept = part.kept};
    for (const Projection& other : parts) {
      if (other.name != part.name) continue;
      if (&other == &part) segment.kept.first += segment.outputs;
      segment.outputs += other.outputs;
    }
    weight.segments.push_back(segment);
  }
  return weight;
}

WeightSpec BlockSite::rows(const Projection& inputs, int unit) const {
  return {.segments = {{full(inputs.name), hidden_size, {0, hidden_size}}},
          .inputs = inputs.outputs,
          .kept_inputs = inputs.kept,
          .unit = unit,
          .transposed = transposed};
}

DeviceVector load_norm(const WeightLoader& loader, const NormSpec& norm, const std::string& name,
                       int size, float gain, std::optional<Range> kept) {
  if (name.empty()) return {};
  std::vector<float> weight =
      loader.floats(name + ".weight", {size}, kept.value_or(Range{0, size}));
  for (float& value : weight) value = (norm.plus_one ? value + 1 : value) * gain;
  return loader.upload(weight);
}

float load_cache_scale(const WeightLoader& loader, const std::string& scope, char kind, int heads) {
  for (const std::string& name :
       {fmt::format("{}.{}_scale", scope, kind), fmt::format("{0}.{1}_proj.{1}_scale", scope, kind),
        fmt::format("{}.{}_proj.output_scale", scope, kind), scope + ".kv_scale"}) {
    const StoredTensor* tensor = loader.source().find(name);
    if (!tensor) continue;
    const int count = std::ranges::count(tensor->shape, heads) > 0 ? heads : 1;
    const std::vector<float> scales = loader.floats(name, {count}, {0, count});
    for (const float scale : scales) {
      if (scale <= 0 || !std::isfinite(scale))
        reject("the checkpoint's {} is {}, but a scale must be above 0; correct it", name, scale);
    }
    return std::ranges::max(scales);
  }
  return 1;
}

ScratchRows Block::reserve(DType type, int64_t rows, int width, int alignment) {
  const ScratchRows reserved{needs_.scratch_bytes,
                             {.dtype = type, .width = width, .stride = round_up(width, alignment)}};
  needs_.scratch_bytes += round_up(rows * pitch_of(reserved.shape), 256);
  return reserved;
}

Linear Block::declare(WeightSpec weight, double use) {
  const uint64_t bytes = weight.kept_bytes(site_.shard.format);
  needs_.weight_bytes += bytes;
  needs_.bytes_per_step += use * static_cast<double>(bytes);
  needs_.flops_per_token += 2 * use * static_cast<double>(weight.kept_elements());
  if (weight.unit > 0) {
    needs_.mixed_width = std::max(needs_.mixed_width, weight.kept_inputs.count);
  } else {
    needs_.expanded_width = std::max(needs_.expanded_width, weight.kept_outputs());
  }
  return Linear(std::move(weight));
}

}  // namespace lockstep
