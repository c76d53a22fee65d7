#include "runtime/models/blocks/attention_base.h"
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
    WeightSpec in = site.columns({of_queries(spec.query), of_keys(spec.key), of_keys(spec.value)},
                                 spec.in_bias);
    if (spec.fused_by_head) in.segments = segments_by_head();
    in_ = declare(std::move(in));
    if (site.in_encoder) return;
    declare_cache({.window = spec.window});
    needs_.flops_per_key = 4.0 * heads_.query_heads.count * spec.shape.head_dim;
    needs_.cached_per_key = 2.0 * heads_.kv_heads.count * spec.shape.head_dim;
  }

  void load(const WeightLoader& loader) override {
    in_.load(loader);
    AttentionBase::load(loader);
    const int heads = spec_.shape.query_heads;
    query_norm_ = load_norm(loader, site_.norm, site_.full(spec_.query_norm), spec_.shape.head_dim);
    key_norm_ = load_norm(loader, site_.norm, site_.full(spec_.key_norm), spec_.shape.head_dim);
    if (spec_.alibi) slopes_ = loader.upload(alibi_slopes(heads, heads_.query_heads));
    if (const RelativeBiasSpec& bias = spec_.relative_bias; !bias.name.empty()) {
      const auto own =
          loader.floats(bias.name + ".weight", {bias.buckets, heads}, heads_.query_heads);
      relative_bias_ = loader.upload(relative_bias(bias, own, site_.in_encoder));
    }
  }

  Rows mix(const BlockStep& step, const Rows& normed) const override {
    const Rows qkv = in_.apply(step.backend, normed, step.space.expanded);
    const CacheView keys = site_.in_encoder ? view_in_place(qkv, heads_.layout) : cache(step);
    if (!site_.in_encoder) {
      step.backend.rotate_and_cache(
          {.qkv = qkv,
           .heads = heads_.layout,
           .angles = spec_.rotary ? step.space.angles[*spec_.rotary].first(qkv.count) : Rows(),
           .slots = group(step).slots,
           .cache = keys,
           .query_norm = query_norm_.get(),
           .key_norm = key_norm_.get(),
           .epsilon = site_.norm.epsilon});
    }
    return attend(step, qkv, keys,
                  {.scale = spec_.scale,
                   .softcap = spec_.softcap,
                   .alibi_slopes = slopes_.get(),
                   .relative_bias = relative_bias_.get(),
                   .bias_radius = spec_.relative_bias.max_distance,
                   .window_left = spec_.window - 1,
                   .window_right = site_.in_encoder ? -1 : 0});
  }

 private:
  std::vector<Segment> segments_by_head() const {
    const int size = spec_.shape.head_dim;
    std::vector<Segment> segments;
    for (int part = 0; part < 3; ++part) {
      for (int head = heads_.query_heads.first; head < heads_.query_heads.end(); ++head) {
        segments.push_back({site_.full(spec_.query),
                            3 * spec_.shape.query_heads * size,
                            {(3 * head + part) * size, size}});
      }
    }
    return segments;
  }

  Linear in_;
  DeviceVector query_norm_;
  DeviceVector key_norm_;
  DeviceVector slopes_;
  DeviceVector relative_bias_;
};

}  // namespace

std::unique_ptr<Block> make_block(const AttentionSpec& spec, const BlockSite& site) {
  return std::make_unique<Attention>(spec, site);
}

}  // namespace lockstep
