#include "runtime/models/families/experts.h"

namespace lockstep::families {
namespace {

constexpr LlamaDefaults kQwenMoe{.vocab_size = 151936,
                                 .hidden_size = 2048,
                                 .mlp_width = 5632,
                                 .layers = 24,
                                 .heads = 16,
                                 .kv_heads = 16,
                                 .positions = 32768};

int window_of(const Config& config) {
  if (config.has("dual_chunk_attention_config")) {
    config.refuse("dual_chunk_attention_config", "Lockstep does not implement that");
  }
  return config.flag("use_sliding_window", false) ? read_window(config, 4096) : 0;
}

}  // namespace

ModelSpec qwen2_moe(const FamilyInput& input) {
  const Config& config = input.config;
  ModelSpec spec = like_llama(input, kQwenMoe);
  const double end = config.number("max_window_layers", 28);
  const auto sliding = [&](int layer) { return layer % 2 == 0 && layer < end; };
  set_windows(config, window_of(config), sliding, spec.decoder);
  for (AttentionSpec& attention : each<AttentionSpec>(spec.decoder))
    attention.in_bias = config.flag("qkv_bias", true);
  add_qwen_experts(config, {.experts = {60, 4, 1408}, .shared_width = 5632}, spec);
  return spec;
}

ModelSpec qwen3_moe(const FamilyInput& input) {
  const Config& config = input.config;
  LlamaDefaults defaults = kQwenMoe;
  defaults.mlp_width = 6144;
  defaults.heads = 32;
  defaults.kv_heads = 4;
  ModelSpec spec = like_llama(input, defaults);
  set_windows(config, window_of(config), [](int) { return true; }, spec.decoder);
  read_attention_bias(config, spec);
  add_head_norms(spec);
  add_qwen_experts(config, {.experts = {128, 8, 768}}, spec);
  return spec;
}

ModelSpec qwen3_vl_moe(const FamilyInput& input) {
  LlamaDefaults defaults = kQwenMoe;
  defaults.positions = 128000;
  defaults.rotary_base = 500000;
  ModelSpec spec = like_llama(input, defaults);
  read_attention_bias(input.config, spec);
  add_head_norms(spec);
  add_qwen_experts(input.config, {.experts = {60, 4, 1408}, .always_renormalises = true}, spec);
  return spec;
}

}  // namespace lockstep::families
