#include "runtime/models/blocks/delta_net_spec.h"
#include "runtime/models/blocks/recurrent.h"

namespace lockstep {
namespace {

class DeltaNet final : public Recurrent {
 public:
  DeltaNet(const DeltaNetSpec& spec, const BlockSite& site)
      : Recurrent(spec, site, StateRule::delta), spec_(spec) {
    if (spec.fused_by_key_head) {
      declare_fused();
      return;
    }
    std::vector<Segment> in;
    for (const Range part : channels())
      in.push_back({name("in_proj_qkv"), 2 * key_width() + value_width(), part});
    in.push_back({name("in_proj_z"), value_width(), values_from(0)});
    declare_inputs(std::move(in),
                   {{name("in_proj_a"), spec.value_heads, shard_.query_heads},
                    {name("in_proj_b"), spec.value_heads, shard_.query_heads}},
                   false);
  }

  void load(const WeightLoader& loader) override {
    Recurrent::load(loader);
    load_convolution(loader, channels(), false);
    // All heads share it, and unlike the family's other norms it is not plus one.
    const int size = spec_.value_dim;
    const std::vector<float> one = loader.floats(name("norm.weight"), {size}, {0, size});
    std::vector<float> weight(scan_.heads.value_width());
    for (size_t i = 0; i < weight.size(); ++i) weight[i] = one[i % size];
    norm_weight_ = loader.upload(weight);
  }

 private:
  std::array<Range, 3> channels() const {
    return {keys_from(0), keys_from(key_width()), values_from(2 * key_width())};
  }

  /// Each key head has its query, its key, its values and their gates; and each's b, then each's a.
  void declare_fused() {
    const int group = scan_.heads.group;
    const int keys = spec_.key_dim;
    const int values = spec_.value_dim;
    const int period = 2 * (keys + group * values);
    std::vector<Segment> in;
    const auto add = [&](int first, int count) {
      in.push_back({name("in_proj_qkvz"), spec_.key_heads * period, {first, count}});
    };
    for (const int part : {0, 1}) {
      for (int head = shard_.kv_heads.first; head < shard_.kv_heads.end(); ++head)
        add(head * period + part * keys, keys);
    }
    std::vector<Segment> gates;
    for (const int part : {0, 1}) {
      for (int head = shard_.query_heads.first; head < shard_.query_heads.end(); ++head) {
        add(head / group * period + 2 * keys + (part * group + head % group) * values, values);
        gates.push_back({name("in_proj_ba"),
                         2 * spec_.value_heads,
                         {(head / group * 2 + 1 - part) * group + head % group, 1}});
      }
    }
    declare_inputs(std::move(in), std::move(gates), false);
  }

  const DeltaNetSpec& spec_;
};

}  // namespace

std::unique_ptr<Block> make_block(const DeltaNetSpec& spec, const BlockSite& site) {
  return std::make_unique<DeltaNet>(spec, site);
}

}  // namespace lockstep
