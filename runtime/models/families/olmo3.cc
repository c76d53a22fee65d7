#include "runtime/models/families/families.h"

namespace lockstep::families {

ModelSpec olmo3(const FamilyInput& input) {
  const Config& config = input.config;
  constexpr double kBase = 500000;
  ModelSpec spec = like_llama(input, {.vocab_size = 50304, .epsilon = 1e-5, .rotary_base = kBase});
  read_attention_bias(config, spec);
  add_head_norms(spec, true);
  set_windows(
      config, read_window(config, 4096), [](int layer) { return layer % 4 != 3; }, spec.decoder);
  add_local_rotary(input, "rope_theta", kBase, spec);
  for (AttentionSpec& attention : each<AttentionSpec>(spec.decoder)) {
    attention.norm.clear();
    attention.post_norm = "post_attention_layernorm";
  }
  for (MlpSpec& mlp : each<MlpSpec>(spec.decoder)) {
    mlp.norm.clear();
    mlp.post_norm = "post_feedforward_layernorm";
  }
  return spec;
}

}  // namespace lockstep::families
