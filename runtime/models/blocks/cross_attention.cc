#include "runtime/models/blocks/attention_base.h"
#include "runtime/models/blocks/lora.h"

namespace lockstep {
namespace {

class CrossAttention final : public AttentionBase {
 public:
  CrossAttention(const CrossAttentionSpec& spec, const BlockSite& site)
      : AttentionBase(spec, site),
        query_(declare_adaptable(site.columns({of_queries(spec.query)}, spec.in_bias))),
        memory_(declare_adaptable(
            site.columns({of_keys(spec.key), of_keys(spec.value)}, spec.in_bias), 0)) {
    declare_cache({.cross = true});
  }

  void load(const WeightLoader& loader) override {
    query_.load(loader);
    memory_.load(loader);
    AttentionBase::load(loader);
  }

  Rows mix(const BlockStep& step, const Rows& normed) const override {
    return attend(step, apply_adapted(step, query_, normed, step.space.expanded), cache(step),
                  {.scale = spec_.scale, .window_right = -1});
  }

  void remember_encoder(const BlockStep& step, const Rows& encoded) const override {
    HeadLayout heads = heads_.layout;
    heads.query_heads = 0;
    step.backend.rotate_and_cache(
        {.qkv = apply_adapted(step, memory_, encoded, step.space.expanded),
         .heads = heads,
         .slots = step.input.groups.front().slots,
         .cache = cache(step)});
  }

 private:
  Linear query_;
  Linear memory_;  ///< Gives the keys and values.
};

}  // namespace

std::unique_ptr<Block> make_block(const CrossAttentionSpec& spec, const BlockSite& site) {
  return std::make_unique<CrossAttention>(spec, site);
}

}  // namespace lockstep
