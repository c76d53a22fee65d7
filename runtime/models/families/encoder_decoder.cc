#include <cmath>

#include "runtime/models/families/families.h"

namespace lockstep::families {
namespace {

AttentionSpec t5_attention(const Config& config, const std::string& block,
                           const std::string& kind) {
  const int heads = config.size("num_heads", 8);
  const AttentionShape shape{heads, heads, config.size("d_kv", 64)};
  usual_scale(shape);  // For its checks. T5 does not scale its scores.
  const std::string prefix = block + "." + kind;
  return {.shape = shape,
          .norm = block + ".layer_norm",
          .query = prefix + ".q",
          .key = prefix + ".k",
          .value = prefix + ".v",
          .out = prefix + ".o"};
}

MlpSpec t5_mlp(const Config& config, const std::string& block) {
  const std::string kind = config.text("feed_forward_proj", "relu");
  const bool gated = config.flag("is_gated_act", kind.starts_with("gated-"));
  const std::string usual = kind == "gated-gelu" ? "gelu_new" : kind.substr(kind.find('-') + 1);
  const std::string key = config.has("dense_act_fn") ? "dense_act_fn" : "feed_forward_proj";
  const std::string prefix = block + ".DenseReluDense";
  return {.width = config.size("d_ff", 2048),
          .norm = block + ".layer_norm",
          .gate = prefix + (gated ? ".wi_0" : ".wi"),
          .up = gated ? prefix + ".wi_1" : "",
          .down = prefix + ".wo",
          .activation = read_activation(config, key, config.text("dense_act_fn", usual))};
}

StackSpec t5_stack(const Config& config, const std::string& side, int count) {
  const RelativeBiasSpec bias{
      .name = side + ".block.0.layer.0.SelfAttention.relative_attention_bias",
      .buckets = config.size("relative_attention_num_buckets", 32),
      .max_distance = config.size("relative_attention_max_distance", 128)};
  if (bias.buckets < 4 || bias.max_distance <= bias.buckets / 2 || bias.max_distance > 1 << 16) {
    config.refuse("relative_attention_max_distance",
                  "it must be at most 65536, and above half of at least 4 buckets");
  }
  AttentionSpec attention = t5_attention(config, "layer.0", "SelfAttention");
  attention.relative_bias = bias;
  std::vector<BlockSpec> blocks{attention};
  if (side == "decoder")
    blocks.emplace_back(CrossAttentionSpec{t5_attention(config, "layer.1", "EncDecAttention")});
  blocks.emplace_back(t5_mlp(config, fmt::format("layer.{}", blocks.size())));
  return {.layers = repeat_layer(count, blocks),
          .prefix = side + ".block",
          .final_norm = side + ".final_layer_norm"};
}

AttentionSpec bart_attention(const AttentionShape& shape, const std::string& name) {
  return {.shape = shape,
          .scale = usual_scale(shape),
          .norm = name + "_layer_norm",
          .query = name + ".q_proj",
          .key = name + ".k_proj",
          .value = name + ".v_proj",
          .out = name + ".out_proj",
          .in_bias = true,
          .out_bias = true};
}

StackSpec bart_stack(const Config& config, const std::string& side) {
  const AttentionShape shape =
      even_heads(config.size("d_model", 1024), config.size(side + "_attention_heads", 16));
  const std::string activation = config.text("activation_function", "gelu");
  std::vector<BlockSpec> blocks{bart_attention(shape, "self_attn")};
  if (side == "decoder")
    blocks.emplace_back(CrossAttentionSpec{bart_attention(shape, "encoder_attn")});
  blocks.emplace_back(
      MlpSpec{.width = config.size(side + "_ffn_dim", 4096),
              .norm = "final_layer_norm",
              .gate = "fc1",
              .down = "fc2",
              .activation = read_activation(config, "activation_function", activation),
              .bias = true});
  return {.layers = repeat_layer(config.size(side + "_layers", 12), blocks),
          .prefix = "model." + side + ".layers",
          .positions = "model." + side + ".embed_positions",
          .embedding_norm = "model." + side + ".layernorm_embedding"};
}

}  // namespace

ModelSpec t5(const FamilyInput& input) {
  const Config& config = input.config;
  const int layers = config.size("num_layers", 6);
  ModelSpec spec{.hidden_size = config.size("d_model", 512),
                 .vocab_size = config.size("vocab_size", 32128),
                 .context = config.size("n_positions", 512),
                 .context_is_a_limit = false,
                 .decoder = t5_stack(config, "decoder", config.size("num_decoder_layers", layers)),
                 .encoder = t5_stack(config, "encoder", layers),
                 .norm = {static_cast<float>(config.positive("layer_norm_epsilon", 1e-6))},
                 .embedding = {"shared", "encoder.embed_tokens", "decoder.embed_tokens"},
                 .tied_embeddings = config.flag("tie_word_embeddings", true),
                 .overflows_float16 = true};
  if (config.flag("scale_decoder_outputs", spec.tied_embeddings)) {
    spec.head_scale = static_cast<float>(1 / std::sqrt(spec.hidden_size));
  }
  return spec;
}

ModelSpec bart(const FamilyInput& input) {
  const Config& config = input.config;
  require_off(config, "normalize_before");
  require_off(config, "add_final_layer_norm");
  if (!config.flag("tie_word_embeddings", true)) {
    config.refuse("tie_word_embeddings", "Lockstep's BART has one embedding for both its halves");
  }
  ModelSpec spec{
      .hidden_size = config.size("d_model", 1024),
      .vocab_size = config.size("vocab_size", 50265),
      .context = config.size("max_position_embeddings", 1024),
      .decoder = bart_stack(config, "decoder"),
      .encoder = bart_stack(config, "encoder"),
      .norm = {.epsilon = 1e-5F, .centred = true},
      .residual = Residual::post_norm,
      .position_offset = 2,
      .embedding = {"model.shared", "model.decoder.embed_tokens", "model.encoder.embed_tokens"},
      .tied_embeddings = true,
      .head_bias = "final_logits_bias",
      .optional_head_bias = true};
  if (config.flag("scale_embedding", false)) {
    spec.embedding_scale = static_cast<float>(std::sqrt(spec.hidden_size));
  }
  return spec;
}

}  // namespace lockstep::families
