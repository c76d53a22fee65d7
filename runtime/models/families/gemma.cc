#include <cmath>

#include "runtime/models/families/families.h"

namespace lockstep::families {
namespace {

constexpr LlamaDefaults kGemma2{.vocab_size = 256000,
                                .hidden_size = 2304,
                                .mlp_width = 9216,
                                .layers = 26,
                                .heads = 8,
                                .kv_heads = 4,
                                .head_dim = 256,
                                .positions = 8192,
                                .tied = true,
                                .activation = "gelu_pytorch_tanh",
                                .activation_key = "hidden_activation"};

ModelSpec like_gemma(const FamilyInput& input, const LlamaDefaults& defaults) {
  require_off(input.config, "use_bidirectional_attention");
  ModelSpec spec = like_llama(input, defaults);
  read_attention_bias(input.config, spec);
  spec.norm.plus_one = true;
  spec.embedding_scale = static_cast<float>(std::sqrt(spec.hidden_size));
  return spec;
}

/// Every `period`-th layer sees all positions, and the others a window.
ModelSpec like_gemma2(const FamilyInput& input, const LlamaDefaults& defaults, int period) {
  const Config& config = input.config;
  ModelSpec spec = like_gemma(input, defaults);
  const auto windowed = [&](int layer) { return (layer + 1) % period != 0; };
  set_windows(config, read_window(config, 4096), windowed, spec.decoder);
  const double scale = 1 / std::sqrt(config.positive("query_pre_attn_scalar", 256));
  for (AttentionSpec& attention : each<AttentionSpec>(spec.decoder)) {
    attention.scale = static_cast<float>(scale);
    attention.post_norm = "post_attention_layernorm";
  }
  for (MlpSpec& mlp : each<MlpSpec>(spec.decoder)) {
    mlp.norm = "pre_feedforward_layernorm";
    mlp.post_norm = "post_feedforward_layernorm";
  }
  spec.overflows_float16 = true;
  return spec;
}

float read_cap(const Config& config, const std::string& key, float fallback) {
  if (config.has(key)) return static_cast<float>(config.positive(key));
  return config.is_null(key) ? 0 : fallback;
}

}  // namespace

ModelSpec gemma(const FamilyInput& input) {
  ModelSpec spec = like_gemma(input, {.vocab_size = 256000,
                                      .hidden_size = 3072,
                                      .mlp_width = 24576,
                                      .layers = 28,
                                      .heads = 16,
                                      .kv_heads = 16,
                                      .head_dim = 256,
                                      .positions = 8192,
                                      .tied = true,
                                      .activation = "gelu_pytorch_tanh"});
  // The first releases say "gelu", and mean its tanh form.
  for (MlpSpec& mlp : each<MlpSpec>(spec.decoder)) {
    if (mlp.activation == Activation::gelu) mlp.activation = Activation::gelu_tanh;
  }
  return spec;
}

ModelSpec gemma2(const FamilyInput& input) {
  ModelSpec spec = like_gemma2(input, kGemma2, 2);
  for (AttentionSpec& attention : each<AttentionSpec>(spec.decoder)) {
    attention.softcap = read_cap(input.config, "attn_logit_softcapping", 50);
  }
  spec.head_softcap = read_cap(input.config, "final_logit_softcapping", 30);
  return spec;
}

ModelSpec gemma3(const FamilyInput& input) {
  const Config& config = input.config;
  LlamaDefaults defaults = kGemma2;
  defaults.vocab_size = 262208;
  defaults.positions = 131072;
  defaults.rotary_base = 1e6;
  ModelSpec spec = like_gemma2(input, defaults, config.size("sliding_window_pattern", 6));
  // The published limit has the scaling's factor in it already.
  spec.context = config.size("max_position_embeddings", defaults.positions);
  if (config.has("attn_logit_softcapping")) {
    config.refuse("attn_logit_softcapping", "Gemma 3 has no cap on its scores; set it to null");
  }
  spec.head_softcap = read_cap(config, "final_logit_softcapping", 0);
  add_head_norms(spec);
  add_local_rotary(input, "rope_local_base_freq", 10000, spec);
  return spec;
}

}  // namespace lockstep::families
