#include <cmath>

#include "runtime/models/families/experts.h"

namespace lockstep::families {
namespace {

constexpr LlamaDefaults kGemma4{.vocab_size = 262144,
                                .hidden_size = 2304,
                                .mlp_width = 9216,
                                .layers = 30,
                                .heads = 8,
                                .kv_heads = 4,
                                .head_dim = 256,
                                .positions = 131072,
                                .tied = true,
                                .activation = "gelu_pytorch_tanh",
                                .activation_key = "hidden_activation"};

/// A number of things that may be 0.
int read_count(const Config& config, const char* key, int fallback) {
  return config.is_null(key) || config.number(key, fallback) == 0 ? 0 : config.size(key, fallback);
}

/// Full layers have heads of their own size, unless `per_layer_config` has given them those.
void shape_full_layer(const Config& config, AttentionSpec& attention) {
  attention.values_are_keys = config.flag("attention_k_eq_v", false);
  if (config.has("per_layer_config")) return;
  AttentionShape& shape = attention.shape;
  shape.head_dim = config.size("global_head_dim", 512);
  if (attention.values_are_keys)
    shape.kv_heads = config.size("num_global_key_value_heads", shape.kv_heads);
  if (shape.query_heads % shape.kv_heads != 0) {
    config.refuse("num_global_key_value_heads",
                  fmt::format("it must divide the {} query heads", shape.query_heads));
  }
  usual_scale(shape);  // For its checks.
}

void add_experts(const Config& config, int hidden_size, LayerSpec& layer) {
  const auto& mlp = layer.get<MlpSpec>();
  MlpAndExpertsSpec both{mlp.norm, mlp.post_norm, mlp,
                         read_experts(config, {.active_key = "top_k_experts"})};
  both.mlp.post_norm = "post_feedforward_layernorm_1";
  ExpertsSpec& experts = both.experts;
  experts.input_norm = "pre_feedforward_layernorm_2";
  experts.post_norm = "post_feedforward_layernorm_2";
  experts.activation = mlp.activation;
  experts.router = {.name = "router.proj",
                    .expert_scales = "router.per_expert_scale",
                    .input_scale = "router.scale",
                    .input_gain = static_cast<float>(1 / std::sqrt(hidden_size))};
  experts.names = {
      .prefix = "experts", .fused_in = "experts.gate_up_proj", .fused_down = "experts.down_proj"};
  layer.blocks.back() = std::move(both);
}

/// The last layers read the cache of the last earlier one of their kind.
void share_caches(const Config& config, std::vector<LayerSpec>& layers) {
  const int first = static_cast<int>(layers.size()) - read_count(config, "num_kv_shared_layers", 0);
  for (int index = std::max(first, 0); index < std::ssize(layers); ++index) {
    auto& attention = layers[index].get<AttentionSpec>();
    for (int earlier = 0; earlier < first; ++earlier) {
      const auto& other = layers[earlier].get<AttentionSpec>();
      if (other.window != attention.window) continue;
      const bool fits = other.shape.query_heads == attention.shape.query_heads &&
                        other.shape.kv_heads == attention.shape.kv_heads &&
                        other.shape.head_dim == attention.shape.head_dim;
      attention.reads_layer = fits ? std::optional(earlier) : std::nullopt;
    }
    if (!attention.reads_layer) {
      config.refuse(
          "num_kv_shared_layers",
          fmt::format("no layer before those has the window and the heads of layer {}", index));
    }
    if (config.flag("use_double_wide_mlp", false)) layers[index].get<MlpSpec>().width *= 2;
  }
}

}  // namespace

ModelSpec gemma4(const FamilyInput& input) {
  const Config config = input.config.over(Config::parse(
      R"({"rope_parameters": {"full_attention": {"rope_type": "proportional", "rope_theta": 1e6,
                                                 "partial_rotary_factor": 0.25}}})",
      "the defaults"));
  if (config.text("use_bidirectional_attention", "vision") != "vision") {
    config.refuse("use_bidirectional_attention", "Lockstep's text sees only what comes before it");
  }
  ModelSpec spec = like_llama({config, input.max_model_len}, kGemma4);
  spec.embedding_scale = static_cast<float>(std::sqrt(spec.hidden_size));
  if (config.has("final_logit_softcapping"))
    spec.head_softcap = static_cast<float>(config.positive("final_logit_softcapping"));
  spec.overflows_float16 = true;
  read_attention_bias(config, spec);
  add_head_norms(spec);

  std::vector<LayerSpec>& layers = spec.decoder.layers;
  set_windows(
      config, config.size("sliding_window", 512), [](int layer) { return layer % 6 != 5; },
      spec.decoder);
  auto& last = layers.back().get<AttentionSpec>();
  last.window = 0;  // As in `transformers`, whatever `layer_types` says.
  for (LayerSpec& layer : layers) {
    layer.scalar = "layer_scalar";
    auto& attention = layer.get<AttentionSpec>();
    attention.scale = 1;
    attention.value_norm = true;
    attention.post_norm = "post_attention_layernorm";
    if (attention.window == 0) shape_full_layer(config, attention);
    auto& mlp = layer.get<MlpSpec>();
    mlp.norm = "pre_feedforward_layernorm";
    mlp.post_norm = "post_feedforward_layernorm";
  }
  spec.rotaries.clear();
  add_rotary(config,
             {.head_dim = last.shape.head_dim,
              .positions = spec.context,
              .max_model_len = input.max_model_len},
             spec, [](const AttentionSpec& attention) { return attention.window == 0; });
  add_local_rotary({config, input.max_model_len}, "rope_local_base_freq", 10000, spec);
  share_caches(config, layers);

  const int input_width = read_count(config, "hidden_size_per_layer_input", 256);
  const int input_rows = config.size("vocab_size_per_layer_input", 262144);
  const auto count = static_cast<int>(layers.size());
  if (input_width > 0 && input_rows < spec.vocab_size) {
    config.refuse("vocab_size_per_layer_input", "it must cover vocab_size");
  }
  if (input_width > (1 << 24) / count)
    config.refuse("hidden_size_per_layer_input", "it is too large");
  for (int index = 0; index < count; ++index) {
    const Activation activation = layers[index].get<MlpSpec>().activation;
    if (config.flag("enable_moe_block", false))
      add_experts(config, spec.hidden_size, layers[index]);
    if (input_width == 0) continue;
    layers[index].blocks.emplace_back(LayerInputSpec{.width = input_width,
                                                     .layer = index,
                                                     .layers = count,
                                                     .vocab_size = input_rows,
                                                     .post_norm = "post_per_layer_input_norm",
                                                     .activation = activation});
  }
  return spec;
}

}  // namespace lockstep::families
