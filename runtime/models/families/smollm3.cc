#include "runtime/models/families/families.h"

namespace lockstep::families {

ModelSpec smollm3(const FamilyInput& input) {
  const Config& config = input.config;
  ModelSpec spec = like_llama(input, {.vocab_size = 128256,
                                      .hidden_size = 2048,
                                      .layers = 36,
                                      .heads = 16,
                                      .kv_heads = 4,
                                      .positions = 32768,
                                      .tied = true,
                                      .rotary_base = 2e6});
  read_attention_bias(config, spec);
  for (MlpSpec& mlp : each<MlpSpec>(spec.decoder)) mlp.bias = config.flag("mlp_bias", false);

  // Despite the key's name, 1 means that a layer has RoPE.
  std::vector<LayerSpec>& layers = spec.decoder.layers;
  const std::vector<int> listed = config.integers("no_rope_layers");
  if (config.has("no_rope_layers") && listed.size() < layers.size()) {
    config.refuse("no_rope_layers",
                  fmt::format("it must have a number for each of {} layers", layers.size()));
  }
  const int interval = config.size("no_rope_layer_interval", 4);
  const auto lacks_rope = [&](int layer) {
    return listed.empty() ? (layer + 1) % interval == 0 : listed[layer] == 0;
  };
  for (int layer = 0; layer < std::ssize(layers); ++layer) {
    if (lacks_rope(layer)) layers[layer].get<AttentionSpec>().rotary.reset();
  }
  set_windows(config, config.flag("use_sliding_window", false) ? read_window(config, 0) : 0,
              lacks_rope, spec.decoder);
  return spec;
}

}  // namespace lockstep::families
