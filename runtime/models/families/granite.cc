#include "runtime/models/families/families.h"

namespace lockstep::families {

ModelSpec granite(const FamilyInput& input) {
  const Config& config = input.config;
  const auto multiplier = [&](const char* key) {
    return static_cast<float>(config.positive(key, 1));
  };
  ModelSpec spec = llama(input);
  spec.input_scale = multiplier("embedding_multiplier");
  spec.update_scale = multiplier("residual_multiplier");
  spec.head_scale = 1 / multiplier("logits_scaling");
  for (AttentionSpec& attention : each<AttentionSpec>(spec.decoder))
    attention.scale = multiplier("attention_multiplier");
  return spec;
}

}  // namespace lockstep::families
