// GPT-2, and the families that keep its LayerNorm and its fused attention input.

#include "runtime/models/families/families.h"

namespace lockstep::families {
namespace {

/// These configs have two names for most sizes.
int size_under(const Config& config, const char* key, const char* other_key, int fallback) {
  return config.size(key, config.size(other_key, fallback));
}

NormSpec layer_norm(const Config& config) {
  return {.epsilon = static_cast<float>(config.positive("layer_norm_epsilon", 1e-5)),
          .centred = true};
}

ModelSpec like_gpt2(const Config& config, const std::string& activation, bool scale_by_layer) {
  require_off(config, "add_cross_attention");
  const int hidden_size = size_under(config, "n_embd", "hidden_size", 768);
  const AttentionShape shape =
      even_heads(hidden_size, size_under(config, "n_head", "num_attention_heads", 12));
  const AttentionSpec attention{.shape = shape,
                                .scale = usual_scale(shape),
                                .norm = "ln_1",
                                .query = "attn.c_attn",
                                .key = "attn.c_attn",
                                .value = "attn.c_attn",
                                .out = "attn.c_proj",
                                .in_bias = true,
                                .out_bias = true};
  const MlpSpec mlp{.width = config.size("n_inner", 4 * hidden_size),
                    .norm = "ln_2",
                    .gate = "mlp.c_fc",
                    .down = "mlp.c_proj",
                    .activation = read_activation(config, "activation_function", activation),
                    .bias = true};
  std::vector<LayerSpec> layers =
      repeat_layer(size_under(config, "n_layer", "num_hidden_layers", 12), {attention, mlp});
  for (size_t index = 0; index < layers.size(); ++index) {
    float& scale = layers[index].get<AttentionSpec>().scale;
    if (!config.flag("scale_attn_weights", true)) scale = 1;
    if (scale_by_layer) scale /= static_cast<float>(index + 1);
  }
  return {.hidden_size = hidden_size,
          .vocab_size = config.size("vocab_size", 50257),
          .context = size_under(config, "n_positions", "max_position_embeddings", 1024),
          .decoder = StackSpec{.layers = std::move(layers),
                               .prefix = "transformer.h",
                               .positions = "transformer.wpe",
                               .final_norm = "transformer.ln_f"},
          .norm = layer_norm(config),
          .embedding = {"transformer.wte"},
          .tied_embeddings = config.flag("tie_word_embeddings", true)};
}

}  // namespace

ModelSpec gpt2(const FamilyInput& input) {
  const Config& config = input.config;
  ModelSpec spec = like_gpt2(config, config.text("activation_function", "gelu_new"),
                             config.flag("scale_attn_by_inverse_layer_idx", false));
  spec.transposed = true;
  return spec;
}

// docs/models.md lists what no source confirms.
ModelSpec midm(const FamilyInput& input) {
  const Config& config = input.config;
  const bool scale_by_layer = config.flag("scale_attn_by_inverse_layer_idx", false) &&
                              !config.flag("scale_qk_by_inverse_layer_idx", false);
  const std::string activation = config.text("activation_function", "silu");
  ModelSpec spec = like_gpt2(config, activation, scale_by_layer);
  for (MlpSpec& mlp : each<MlpSpec>(spec.decoder)) {
    if (mlp.activation == Activation::silu) mlp.up = "mlp.c_fc";
  }
  spec.optional_block_biases = true;

  const std::string norm = config.text("normalization_type", "layernorm1p");
  if (norm != "layernorm1p" && norm != "layernorm") {
    config.refuse("normalization_type", "Lockstep implements layernorm and layernorm1p");
  }
  spec.norm.plus_one = config.flag("use_layernorm1p", norm == "layernorm1p");
  if (!config.flag("use_absolute_position_embedding", false)) spec.decoder.positions.clear();
  if (config.flag("use_rotary_position_embedding", true)) {
    add_rotary(config,
               {.head_dim = spec.decoder.layers[0].get<AttentionSpec>().shape.head_dim,
                .positions = spec.context,
                .share = 1,
                .share_key = "rotary_percentage"},
               spec);
  }
  return spec;
}

ModelSpec bloom(const FamilyInput& input) {
  const Config& config = input.config;
  const int hidden_size = size_under(config, "n_embed", "hidden_size", 64);
  const AttentionShape shape =
      even_heads(hidden_size, size_under(config, "n_head", "num_attention_heads", 8));
  const std::string fused = "self_attention.query_key_value";
  const AttentionSpec attention{.shape = shape,
                                .scale = usual_scale(shape),
                                .norm = "input_layernorm",
                                .query = fused,
                                .key = fused,
                                .value = fused,
                                .out = "self_attention.dense",
                                .in_bias = true,
                                .out_bias = true,
                                .fused_by_head = true,
                                .alibi = true};
  const MlpSpec mlp{.width = 4 * hidden_size,
                    .norm = "post_attention_layernorm",
                    .gate = "mlp.dense_h_to_4h",
                    .down = "mlp.dense_4h_to_h",
                    .activation = Activation::gelu_tanh,
                    .bias = true};
  const int layers = size_under(config, "n_layer", "num_hidden_layers", 2);
  const bool from_norm = config.flag("apply_residual_connection_post_layernorm", false);
  return {.hidden_size = hidden_size,
          .vocab_size = config.size("vocab_size", 250880),
          .context = config.size("seq_length", 2048),
          .context_is_a_limit = false,
          .decoder = StackSpec{.layers = repeat_layer(layers, {attention, mlp}),
                               .prefix = "transformer.h",
                               .embedding_norm = "transformer.word_embeddings_layernorm",
                               .final_norm = "transformer.ln_f"},
          .norm = layer_norm(config),
          .residual = from_norm ? Residual::from_norm : Residual::pre_norm,
          .embedding = {"transformer.word_embeddings"},
          .tied_embeddings = config.flag("tie_word_embeddings", true)};
}

}  // namespace lockstep::families
