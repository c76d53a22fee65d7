#include "runtime/models/families/families.h"

namespace lockstep::families {
namespace {

ModelSpec like_qwen(const FamilyInput& input, int head_dim) {
  const Config& config = input.config;
  ModelSpec spec = like_llama(input, {.vocab_size = 151936,
                                      .mlp_width = 22016,
                                      .kv_heads = 32,
                                      .head_dim = head_dim,
                                      .positions = 32768});
  const int window = config.flag("use_sliding_window", false) ? read_window(config, 4096) : 0;
  const double first = config.number("max_window_layers", 28);
  set_windows(config, window, [&](int layer) { return layer >= first; }, spec.decoder);
  if (config.has("dual_chunk_attention_config")) {
    config.refuse("dual_chunk_attention_config", "Lockstep does not implement that");
  }
  return spec;
}

}  // namespace

ModelSpec qwen2(const FamilyInput& input) {
  ModelSpec spec = like_qwen(input, 0);
  for (AttentionSpec& attention : each<AttentionSpec>(spec.decoder)) attention.in_bias = true;
  return spec;
}

ModelSpec qwen3(const FamilyInput& input) {
  ModelSpec spec = like_qwen(input, 128);
  read_attention_bias(input.config, spec);
  add_head_norms(spec);
  return spec;
}

// Text has the same position in each of `mrope_section`'s parts, so its RoPE is the plain one.
ModelSpec qwen3_vl(const FamilyInput& input) {
  ModelSpec spec = like_llama(input, {.vocab_size = 151936,
                                      .mlp_width = 22016,
                                      .kv_heads = 32,
                                      .head_dim = 128,
                                      .positions = 128000,
                                      .rotary_base = 500000});
  read_attention_bias(input.config, spec);
  add_head_norms(spec);
  return spec;
}

}  // namespace lockstep::families
