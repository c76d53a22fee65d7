#include "runtime/models/families/families.h"

namespace lockstep::families {

ModelSpec phi(const FamilyInput& input) {
  require_off(input.config, "qk_layernorm");
  ModelSpec spec = like_llama(input, {.vocab_size = 51200,
                                      .hidden_size = 2048,
                                      .mlp_width = 8192,
                                      .layers = 24,
                                      .epsilon = 1e-5,
                                      .activation = "gelu_new",
                                      .rotary_share = 0.5,
                                      .epsilon_key = "layer_norm_eps"});
  for (AttentionSpec& attention : each<AttentionSpec>(spec.decoder)) {
    attention.out = "self_attn.dense";
    attention.in_bias = attention.out_bias = true;
  }
  for (MlpSpec& mlp : each<MlpSpec>(spec.decoder)) {
    mlp = {.width = mlp.width,
           .gate = "mlp.fc1",
           .down = "mlp.fc2",
           .activation = mlp.activation,
           .bias = true};
  }
  spec.decoder.final_norm = "model.final_layernorm";
  spec.norm.centred = true;
  spec.residual = Residual::side_by_side;
  spec.head_bias = "lm_head.bias";
  return spec;
}

ModelSpec phi3(const FamilyInput& input) {
  ModelSpec spec = like_llama(input, {.vocab_size = 32064,
                                      .hidden_size = 3072,
                                      .mlp_width = 8192,
                                      .positions = 4096,
                                      .epsilon = 1e-5,
                                      .rotary_share = 1});
  for (AttentionSpec& attention : each<AttentionSpec>(spec.decoder)) {
    attention.query = attention.key = attention.value = "self_attn.qkv_proj";
  }
  for (MlpSpec& mlp : each<MlpSpec>(spec.decoder)) mlp.gate = mlp.up = "mlp.gate_up_proj";
  set_window_everywhere(input.config, 0, spec);
  return spec;
}

}  // namespace lockstep::families
