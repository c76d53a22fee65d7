#include "runtime/models/blocks/mamba_spec.h"
#include "runtime/models/blocks/recurrent.h"

namespace lockstep {
namespace {

class Mamba final : public Recurrent {
 public:
  // `in_proj` has the output gate, the convolution's channels, and dt.
  Mamba(const MambaSpec& spec, const BlockSite& site)
      : Recurrent(spec, site, StateRule::mamba), spec_(spec) {
    const int first_step = 2 * (value_width() + key_width());
    const auto segment = [&](Range kept) {
      return Segment{name("in_proj"), first_step + spec.value_heads, kept};
    };
    const auto [queries, keys, values] = channels_from(value_width());
    const Range heads = shard_.query_heads;
    declare_inputs({segment(queries), segment(keys), segment(values), segment(values_from(0))},
                   {segment({first_step + heads.first, heads.count})}, spec.bias);
    if (spec.bias) out_bias_ = name("out_proj.bias");
    needs_.weight_bytes +=
        sizeof(float) * (heads.count + (spec.conv_bias ? scan_.heads.channels() : 0));
    scan_.least_step = spec.least_step;
    scan_.most_step = spec.most_step;
  }

  void load(const WeightLoader& loader) override {
    Recurrent::load(loader);
    load_convolution(loader, channels_from(0), spec_.conv_bias);
    norm_weight_ =
        loader.upload(loader.floats(name("norm.weight"), {value_width()}, values_from(0)));
    skip_ = loader.upload(of_own_heads(loader, "D"));
    scan_.skip = skip_.get();
  }

 private:
  /// C, B and x, which are stored the other way round.
  std::array<Range, 3> channels_from(int first) const {
    return {keys_from(first + value_width() + key_width()), keys_from(first + value_width()),
            values_from(first)};
  }

  const MambaSpec& spec_;
  DeviceVector skip_;
};

}  // namespace

std::unique_ptr<Block> make_block(const MambaSpec& spec, const BlockSite& site) {
  return std::make_unique<Mamba>(spec, site);
}

}  // namespace lockstep
