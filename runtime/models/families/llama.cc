// Llama, what other families take from it, and those that differ only in a window or in names.

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "runtime/models/families/families.h"

namespace lockstep::families {
namespace {

constexpr std::array kSizesByLayer = {"num_attention_heads", "num_key_value_heads", "head_dim",
                                      "intermediate_size"};

/// `usual` is the family's default. Where it has none, or the key is null, the size is `derived`.
int size_or(const Config& config, const char* key, int usual, int derived) {
  return config.size(key, usual > 0 && !config.is_null(key) ? usual : std::max(derived, 1));
}

std::vector<BlockSpec> read_blocks(const Config& config, int hidden_size,
                                   const LlamaDefaults& defaults) {
  const int heads = config.size("num_attention_heads", defaults.heads);
  const AttentionShape shape{heads,
                             size_or(config, "num_key_value_heads", defaults.kv_heads, heads),
                             size_or(config, "head_dim", defaults.head_dim, hidden_size / heads)};
  if (heads % shape.kv_heads != 0) {
    config.refuse("num_key_value_heads", fmt::format("it must divide the {} query heads", heads));
  }
  const AttentionSpec attention{.shape = shape,
                                .scale = usual_scale(shape),
                                .norm = "input_layernorm",
                                .query = "self_attn.q_proj",
                                .key = "self_attn.k_proj",
                                .value = "self_attn.v_proj",
                                .out = "self_attn.o_proj"};
  const std::string activation = config.text(defaults.activation_key, defaults.activation);
  const MlpSpec mlp{
      .width = size_or(config, "intermediate_size", defaults.mlp_width, 4 * hidden_size),
      .norm = "post_attention_layernorm",
      .gate = "mlp.gate_proj",
      .up = "mlp.up_proj",
      .down = "mlp.down_proj",
      .activation = read_activation(config, defaults.activation_key, activation)};
  return {attention, mlp};
}

}  // namespace

ModelSpec like_llama(const FamilyInput& input, const LlamaDefaults& defaults) {
  const Config& config = input.config;
  ModelSpec spec{
      .hidden_size = config.size("hidden_size", defaults.hidden_size),
      .vocab_size = config.size("vocab_size", defaults.vocab_size),
      .decoder = StackSpec{.prefix = "model.layers", .final_norm = "model.norm"},
      .norm = {static_cast<float>(config.positive(defaults.epsilon_key, defaults.epsilon))},
      .embedding = {"model.embed_tokens"},
      .tied_embeddings = config.flag("tie_word_embeddings", defaults.tied)};
  std::vector<LayerSpec>& layers = spec.decoder.layers;
  layers = repeat_layer(config.size(defaults.layers_key, defaults.layers),
                        read_blocks(config, spec.hidden_size, defaults));
  const int head_dim = layers[0].get<AttentionSpec>().shape.head_dim;
  for (const auto& [number, own] : config.section("per_layer_config").members()) {
    size_t index = 0;
    const char* end = number.data() + number.size();
    if (std::from_chars(number.data(), end, index) != std::from_chars_result{end, {}} ||
        index >= layers.size()) {
      own.complain(fmt::format("names no layer; number them from 0 to {}", layers.size() - 1));
    }
    for (const std::string& key : own.as_object().keys()) {
      if (std::ranges::count(kSizesByLayer, key) > 0) continue;
      own.refuse(key,
                 fmt::format("only these may differ by layer: {}", fmt::join(kSizesByLayer, ", ")));
    }
    layers[index].blocks = read_blocks(own.over(config), spec.hidden_size, defaults);
  }
  spec.reads_per_layer_config = true;
  add_rotary(config,
             {.head_dim = head_dim,
              .positions = config.size("max_position_embeddings", defaults.positions),
              .max_model_len = input.max_model_len,
              .base = defaults.rotary_base,
              .share = defaults.rotary_share},
             spec);
  spec.context = spec.rotaries.front().context;
  return spec;
}

void read_attention_bias(const Config& config, ModelSpec& spec) {
  for (AttentionSpec& attention : each<AttentionSpec>(spec.decoder)) {
    attention.in_bias = attention.out_bias = config.flag("attention_bias", false);
  }
}

void add_head_norms(ModelSpec& spec, bool across) {
  for (AttentionSpec& attention : each<AttentionSpec>(spec.decoder)) {
    attention.query_norm = "self_attn.q_norm";
    attention.key_norm = "self_attn.k_norm";
    attention.norms_span_heads = across;
  }
}

void add_local_rotary(const FamilyInput& input, const char* base_key, double base,
                      ModelSpec& spec) {
  add_rotary(input.config,
             {.head_dim = spec.decoder.layers[0].get<AttentionSpec>().shape.head_dim,
              .positions = spec.context,
              .max_model_len = input.max_model_len,
              .base = base,
              .local_base_key = base_key},
             spec, [](const AttentionSpec& attention) { return attention.window > 0; });
}

void set_window_everywhere(const Config& config, int fallback, ModelSpec& spec) {
  const auto every = [](int) { return true; };
  set_windows(config, read_window(config, fallback), every, spec.decoder);
}

ModelSpec llama(const FamilyInput& input) {
  const Config& config = input.config;
  ModelSpec spec = like_llama(input, {});
  read_attention_bias(config, spec);
  for (MlpSpec& mlp : each<MlpSpec>(spec.decoder)) mlp.bias = config.flag("mlp_bias", false);
  if (read_window(config, 0) > 0 && read_window(config, 0) < spec.context) {
    config.refuse("sliding_window", "Llama has no window; remove it, or set model_type to mistral");
  }
  return spec;
}

ModelSpec mistral(const FamilyInput& input) {
  ModelSpec spec = like_llama(input, {.mlp_width = 14336, .kv_heads = 8, .positions = 131072});
  set_window_everywhere(input.config, 4096, spec);
  return spec;
}

ModelSpec ministral3(const FamilyInput& input) {
  const Config config = input.config.over(Config::parse(
      R"({"rope_parameters": {"type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1,
          "mscale_all_dim": 1, "original_max_position_embeddings": 16384,
          "llama_4_scaling_beta": 0.1}})",
      "the defaults"));
  ModelSpec spec = like_llama({config, input.max_model_len}, {.vocab_size = 131072,
                                                              .mlp_width = 14336,
                                                              .layers = 34,
                                                              .kv_heads = 8,
                                                              .head_dim = 128,
                                                              .positions = 262144,
                                                              .epsilon = 1e-5});
  set_window_everywhere(config, 0, spec);
  const Config rope = scaling_section(config);
  if (rope.number("llama_4_scaling_beta", 0) == 0) return spec;
  for (AttentionSpec& attention : each<AttentionSpec>(spec.decoder)) {
    attention.query_growth = static_cast<float>(rope.positive("llama_4_scaling_beta"));
    attention.growth_period = rope.size("original_max_position_embeddings");
  }
  return spec;
}

ModelSpec exaone(const FamilyInput& input) {
  ModelSpec spec = like_llama(input, {.vocab_size = 102400,
                                      .hidden_size = 2048,
                                      .mlp_width = 0,
                                      .epsilon = 1e-5,
                                      .tied = true,
                                      .layers_key = "num_layers",
                                      .epsilon_key = "layer_norm_epsilon",
                                      .activation_key = "activation_function"});
  StackSpec& decoder = spec.decoder;
  decoder.prefix = "transformer.h";
  for (AttentionSpec& attention : each<AttentionSpec>(decoder)) {
    attention.norm = "ln_1";
    attention.query = "attn.attention.q_proj";
    attention.key = "attn.attention.k_proj";
    attention.value = "attn.attention.v_proj";
    attention.out = "attn.attention.out_proj";
  }
  for (MlpSpec& mlp : each<MlpSpec>(decoder)) {
    mlp.norm = "ln_2";
    mlp.gate = "mlp.c_fc_0";
    mlp.up = "mlp.c_fc_1";
    mlp.down = "mlp.c_proj";
  }
  decoder.final_norm = "transformer.ln_f";
  spec.embedding = {"transformer.wte"};
  return spec;
}

}  // namespace lockstep::families
