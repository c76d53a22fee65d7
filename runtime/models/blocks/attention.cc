#include "runtime/models/blocks/attention_base.h"
#include "runtime/models/blocks/lora.h"
#include "runtime/models/blocks/position_bias.h"

namespace lockstep {
namespace {

/// An encoder's keys are used once, so it attends to them where they are: as one large block.
CacheView view_in_place(const Rows& qkv, const HeadLayout& heads) {
  const auto from_head = [&](int head) {
    return PagedTensor{.data = columns(qkv, head * heads.head_dim, 0).data,
                       .slot_stride = qkv.stride,
                       .head_stride = heads.head_dim};
  };
  return {.keys = from_head(heads.query_heads),
          .values = from_head(heads.query_heads + heads.kv_heads),
          .dtype = qkv.dtype,
          .num_blocks = 1,
          .block_size = qkv.count};
}

class Attention final : public AttentionBase {
 public:
  Attention(const AttentionSpec& spec, const BlockSite& site) : AttentionBase(spec, site) {
    WeightSpec input = input_weight();
    for (Segment& segment : input.segments) segment.precise = site.precise;
    in_ = declare_adaptable(std::move(input));
    if (spec.values_are_keys && !spec.reads_layer) copied_ = of_keys(spec.key).kept.count;
    needs_.expanded_width += copied_;
    for (const Projection& normed : {of_queries(spec.query_norm), of_keys(spec.key_norm)}) {
      const int size = spec.norms_span_heads ? normed.kept.count : spec.shape.head_dim;
      if (!normed.name.empty()) needs_.weight_bytes += size * sizeof(float);
    }
    if (spec.norms_span_heads)
      squares_ = reserve(mean_square_type(site.shard.partial_type), site.shard.max_tokens, 2, 1);
    if (site.in_encoder) return;
    if (!spec.reads_layer) declare_cache({.window = spec.window});
    needs_.flops_per_key = 4.0 * heads_.query_heads.count * spec.shape.head_dim;
    needs_.cached_per_key = 2.0 * heads_.kv_heads.count * spec.shape.head_dim;
  }

  void load(const WeightLoader& loader) override {
    in_.load(loader);
    AttentionBase::load(loader);
    const int heads = spec_.shape.query_heads;
    query_norm_ = load_head_norm(loader, of_queries(spec_.query_norm));
    if (!spec_.reads_layer) key_norm_ = load_head_norm(loader, of_keys(spec_.key_norm));
    if (!spec_.sinks.empty())
      sinks_ = loader.upload(loader.floats(site_.full(spec_.sinks), {heads}, heads_.query_heads));
    if (spec_.alibi) slopes_ = loader.upload(alibi_slopes(heads, heads_.query_heads));
    if (const RelativeBiasSpec& bias = spec_.relative_bias; !bias.name.empty()) {
      const auto own =
          loader.floats(bias.name + ".weight", {bias.buckets, heads}, heads_.query_heads);
      relative_bias_ = loader.upload(relative_bias(bias, own, site_.in_encoder));
    }
  }

  Rows mix(const BlockStep& step, const Rows& normed) const override {
    const Rows qkv = step.space.expanded.first(normed.count, needs_.expanded_width);
    const int projected = qkv.width - copied_;
    apply_adapted(step, in_, normed, columns(qkv, 0, projected));
    if (copied_ > 0) {
      step.backend.copy_rows({.from = columns(qkv, projected - copied_, copied_).data,
                              .from_pitch = pitch_of(qkv),
                              .to = columns(qkv, projected, copied_).data,
                              .to_pitch = pitch_of(qkv),
                              .count = qkv.count,
                              .bytes = copied_ * size_of(qkv.dtype)});
    }
    const CacheView keys = site_.in_encoder ? view_in_place(qkv, heads_.layout) : cache(step);
    std::optional<RotateAndCacheArgs> rotation;
    if (!site_.in_encoder) rotation = prepare_rotation(step, qkv, keys);
    const Rows attended = attend(step, qkv, keys,
                                 {.scale = spec_.scale,
                                  .softcap = spec_.softcap,
                                  .alibi_slopes = slopes_.get(),
                                  .relative_bias = relative_bias_.get(),
                                  .bias_radius = spec_.relative_bias.max_distance,
                                  .window_left = spec_.window - 1,
                                  .window_right = site_.in_encoder ? -1 : 0,
                                  .sinks = sinks_.get()},
                                 rotation);
    if (spec_.output_gate) {
      step.backend.activate({.activation = Activation::sigmoid,
                             .gate = columns(qkv, qkv.width - attended.width, attended.width),
                             .up = attended,
                             .out = attended});
    }
    return attended;
  }

 private:
  /// Gives the queries, the keys, the values, and then any gates.
  WeightSpec input_weight() const {
    const std::string none;
    const std::string& key = spec_.reads_layer ? none : spec_.key;
    const std::string& value = spec_.reads_layer || spec_.values_are_keys ? none : spec_.value;
    WeightSpec in =
        site_.columns({of_queries(spec_.query), of_keys(key), of_keys(value)}, spec_.in_bias);
    std::vector<Segment>& segments = in.segments;
    if (spec_.fused_by_head) {
      segments.clear();
      for (int part = 0; part < 3; ++part) add_by_head(part, 3, segments);
    } else if (spec_.output_gate) {
      const std::vector<Segment> others(segments.begin() + 1, segments.end());
      segments.clear();
      add_by_head(0, 2, segments);
      segments.insert(segments.end(), others.begin(), others.end());
      add_by_head(1, 2, segments);
    }
    return in;
  }

  /// For a query projection in which each head has several parts.
  void add_by_head(int part, int parts, std::vector<Segment>& segments) const {
    const int size = spec_.shape.head_dim;
    for (int head = heads_.query_heads.first; head < heads_.query_heads.end(); ++head) {
      segments.push_back({site_.full(spec_.query),
                          parts * spec_.shape.query_heads * size,
                          {(parts * head + part) * size, size}});
    }
  }

  DeviceVector load_head_norm(const WeightLoader& loader, const Projection& normed) const {
    const std::string name = site_.full(normed.name);
    if (!spec_.norms_span_heads) return load_norm(loader, site_.norm, name, spec_.shape.head_dim);
    return load_norm(loader, site_.norm, name, normed.outputs, 1, normed.kept);
  }

  RotateAndCacheArgs prepare_rotation(const BlockStep& step, const Rows& qkv,
                                      const CacheView& keys) const {
    HeadLayout heads = heads_.layout;
    if (spec_.reads_layer) heads.kv_heads = 0;
    const Rows squares = spec_.norms_span_heads ? squares_.first(step, qkv.count) : Rows();
    if (spec_.norms_span_heads) {
      step.backend.mean_squares({qkv, heads, spec_.shape.query_heads, squares.data});
      all_reduce({step.backend, step.ranks}, squares);
    }
    return {.qkv = qkv,
            .heads = heads,
            .angles = spec_.rotary ? step.space.angles[*spec_.rotary].first(qkv.count) : Rows(),
            .slots = group(step).slots,
            .cache = keys,
            .query_norm = query_norm_.get(),
            .key_norm = key_norm_.get(),
            .epsilon = site_.norm.epsilon,
            .mean_squares = squares.data,
            .value_norm = spec_.value_norm,
            .query_growth = spec_.query_growth,
            .growth_period = spec_.growth_period,
            .positions = step.input.positions};
  }

  Linear in_;
  int copied_ = 0;  ///< The columns of keys that serve as values too.
  DeviceVector query_norm_;
  DeviceVector key_norm_;
  ScratchRows squares_;
  DeviceVector sinks_;
  DeviceVector slopes_;
  DeviceVector relative_bias_;
};

}  // namespace

std::unique_ptr<Block> make_block(const AttentionSpec& spec, const BlockSite& site) {
  return std::make_unique<Attention>(spec, site);
}

}  // namespace lockstep
