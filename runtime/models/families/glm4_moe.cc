#include "runtime/models/families/experts.h"

namespace lockstep::families {

ModelSpec glm4_moe(const FamilyInput& input) {
  const Config& config = input.config;
  ModelSpec spec = like_llama(input, {.vocab_size = 151552,
                                      .mlp_width = 10944,
                                      .layers = 46,
                                      .heads = 96,
                                      .kv_heads = 8,
                                      .positions = 131072,
                                      .epsilon = 1e-5,
                                      .rotary_share = 0.5});
  for (AttentionSpec& attention : each<AttentionSpec>(spec.decoder))
    attention.in_bias = config.flag("attention_bias", false);
  if (config.flag("use_qk_norm", false)) add_head_norms(spec);
  add_deepseek_experts(config, {.experts = {128, 8, 1408}}, spec);
  return spec;
}

}  // namespace lockstep::families
