#include "runtime/models/blocks/block.h"
#include "runtime/models/blocks/lora.h"

namespace lockstep {
namespace {

class Mlp final : public Block {
 public:
  Mlp(const MlpSpec& spec, const BlockSite& site) : Block(site), spec_(spec) {
    const Range own = deal(spec.width, kMlpUnit, site.shard.rank, site.shard.ranks);
    in_ = declare_adaptable(
        site.columns({{spec.gate, spec.width, own}, {spec.up, spec.width, own}}, spec.bias));
    out_ = declare_adaptable(site.rows({spec.down, spec.width, own}, kMlpUnit));
    needs_.mlp_width = own.count;
    if (spec.bias) out_bias_ = site.full(spec.down + ".bias");
  }

  void load(const WeightLoader& loader) override {
    in_.load(loader);
    out_.load(loader);
  }

  Rows mix(const BlockStep& step, const Rows& normed) const override {
    const int width = needs_.mlp_width;
    const Rows projected = apply_adapted(step, in_, normed, step.space.expanded);
    const Rows activated = step.space.mixed.first(normed.count, width);
    step.backend.activate({.activation = spec_.activation,
                           .gate = columns(projected, 0, width),
                           .up = spec_.up.empty() ? Rows() : columns(projected, width, width),
                           .out = activated});
    return activated;
  }

  void project(const BlockStep& step, const Rows& mixed, const Rows& sum,
               bool accumulates) const override {
    apply_partial_adapted(step, out_, mixed, sum, accumulates);
  }

  bool takes_any_rows() const override { return true; }

 private:
  const MlpSpec& spec_;
  Linear in_;
  Linear out_;
};

}  // namespace

std::unique_ptr<Block> make_block(const MlpSpec& spec, const BlockSite& site) {
  return std::make_unique<Mlp>(spec, site);
}

}  // namespace lockstep
