// Qwen3-Next and Qwen 3.5: mostly delta-net layers, with gated attention in between.

#include "runtime/models/families/experts.h"
#include "runtime/models/families/recurrent.h"

namespace lockstep::families {
namespace {

DeltaNetSpec read_delta_net(const Config& config) {
  DeltaNetSpec spec{read_recurrent(config, {.value_heads = {"linear_num_value_heads", 32},
                                            .key_heads = {"linear_num_key_heads", 16},
                                            .key_dim = {"linear_key_head_dim", 128},
                                            .value_dim = {"linear_value_head_dim", 128},
                                            .taps = {"linear_conv_kernel_dim", 4},
                                            .activation = "hidden_act"})};
  spec.norm = "input_layernorm";
  spec.module = "linear_attn";
  const std::string gate = config.text("output_gate_type", "silu");
  if (gate != "silu" && gate != "swish")
    config.refuse("output_gate_type", "Lockstep implements only silu");
  return spec;
}

// Text has the same position in each of `mrope_section`'s parts, so its RoPE is the plain one.
ModelSpec like_qwen3_next(const FamilyInput& input, LlamaDefaults defaults) {
  const Config& config = input.config;
  defaults.heads = 16;
  defaults.head_dim = 256;
  defaults.positions = 32768;
  defaults.rotary_share = 0.25;
  ModelSpec spec = like_llama(input, defaults);
  spec.norm.plus_one = true;
  read_attention_bias(config, spec);
  add_head_norms(spec);
  for (AttentionSpec& attention : each<AttentionSpec>(spec.decoder)) attention.output_gate = true;
  if (!config.flag("attn_output_gate", true))
    config.refuse("attn_output_gate", "in this family, Lockstep implements only true");
  require_off(config, "use_sliding_window");

  std::vector<LayerSpec>& layers = spec.decoder.layers;
  const std::vector<std::string> types = config.texts("layer_types");
  if (!types.empty() && types.size() != layers.size()) {
    config.refuse("layer_types", fmt::format("it must name each of {} layers", layers.size()));
  }
  const int period = config.size("full_attention_interval", 4);
  const DeltaNetSpec delta_net = read_delta_net(config);
  for (size_t index = 0; index < layers.size(); ++index) {
    if (types.empty() ? (index + 1) % period != 0 : types[index] == "linear_attention") {
      layers[index].blocks.front() = delta_net;
    } else if (!types.empty() && types[index] != "full_attention") {
      config.refuse("layer_types", "Lockstep implements full_attention and linear_attention");
    }
  }
  require_attention(config, types.empty() ? "full_attention_interval" : "layer_types", spec);
  return spec;
}

}  // namespace

ModelSpec qwen3_next(const FamilyInput& input) {
  ModelSpec spec = like_qwen3_next(
      input,
      {.vocab_size = 151936, .hidden_size = 2048, .mlp_width = 5632, .layers = 48, .kv_heads = 2});
  for (DeltaNetSpec& block : each<DeltaNetSpec>(spec.decoder)) block.fused_by_key_head = true;
  add_qwen_experts(input.config,
                   {.experts = {512, 10, 512}, .shared_width = 512, .renormalise = true}, spec);
  return spec;
}

ModelSpec qwen3_5(const FamilyInput& input) {
  return like_qwen3_next(input, {.vocab_size = 248320, .mlp_width = 12288, .kv_heads = 4});
}

ModelSpec qwen3_5_moe(const FamilyInput& input) {
  ModelSpec spec = like_qwen3_next(
      input, {.vocab_size = 248320, .hidden_size = 2048, .layers = 40, .kv_heads = 2});
  add_qwen_experts(input.config,
                   {.experts = {256, 8, 512},
                    .shared_width = 512,
                    .always_renormalises = true,
                    .always_sparse = true},
                   spec);
  return spec;
}

}  // namespace lockstep::families
