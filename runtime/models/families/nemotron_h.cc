// Nemotron-H: one block in each layer, and no positions but what Mamba gives.

#include <map>

#include "runtime/models/families/experts.h"
#include "runtime/models/families/recurrent.h"

namespace lockstep::families {
namespace {

/// Some keys have an older name too, which wins.
const char* spelling(const Config& config, const char* old, const char* usual) {
  return config.has(old) ? old : usual;
}

Activation mlp_activation(const Config& config) {
  return read_activation(config, "mlp_hidden_act", config.text("mlp_hidden_act", "relu2"));
}

MambaSpec read_mamba(const Config& config) {
  MambaSpec spec{
      read_recurrent(config, {.value_heads = {"mamba_num_heads", 128},
                              .key_heads = {spelling(config, "mamba_n_groups", "n_groups"), 8},
                              .key_dim = {"ssm_state_size", 128},
                              .value_dim = {"mamba_head_dim", 64},
                              .taps = {spelling(config, "mamba_d_conv", "conv_kernel"), 4},
                              .activation = "mamba_hidden_act"})};
  spec.norm = "norm";
  spec.module = "mixer";
  spec.bias = config.flag("use_bias", false);
  spec.conv_bias = config.flag(spelling(config, "mamba_conv_bias", "use_conv_bias"), true);
  const char* key = spelling(config, "mamba_dt_limit", "time_step_limit");
  if (!config.has(key)) return spec;
  const std::vector<double> limits = config.numbers(key);
  if (limits.size() != 2 || !(limits[0] <= limits[1]))
    config.refuse(key, "it must be the least time step and then the largest");
  spec.least_step = static_cast<float>(limits[0]);
  spec.most_step = static_cast<float>(limits[1]);
  return spec;
}

AttentionSpec read_attention(const Config& config) {
  const int heads = config.size("num_attention_heads", 32);
  const AttentionShape shape{
      heads, config.size("num_key_value_heads", config.is_null("num_key_value_heads") ? heads : 8),
      config.size("head_dim", config.size("attention_head_dim", 128))};
  if (heads % shape.kv_heads != 0) {
    config.refuse("num_key_value_heads", fmt::format("it must divide the {} query heads", heads));
  }
  require_off(config, "attention_bias");
  if (config.has("sliding_window"))
    config.refuse("sliding_window", "in this family, Lockstep implements no window");
  return {.shape = shape,
          .scale = usual_scale(shape),
          .norm = "norm",
          .query = "mixer.q_proj",
          .key = "mixer.k_proj",
          .value = "mixer.v_proj",
          .out = "mixer.o_proj"};
}

MlpSpec ungated_mlp(const Config& config, const std::string& module, int width) {
  const Activation activation = mlp_activation(config);
  const bool bias = config.flag("mlp_bias", false);
  return {.width = width,
          .gate = module + ".up_proj",
          .down = module + ".down_proj",
          .activation = activation,
          .bias = bias};
}

ExpertsSpec read_ungated_experts(const Config& config) {
  require_off(config, "mlp_bias");
  ExpertsSpec experts = read_deepseek_experts(config, {.experts = {8, 2, 7688}}, "mixer");
  experts.norm = "norm";
  experts.names.gate = "up_proj";
  experts.names.up.clear();
  experts.names.fused_in = "mixer.experts.up_proj";
  experts.activation = mlp_activation(config);
  if (config.number("n_shared_experts", 1) != 1)
    config.refuse("n_shared_experts", "in this family, Lockstep implements only 1");
  experts.shared = ungated_mlp(config, "mixer.shared_experts",
                               config.size("moe_shared_expert_intermediate_size", 7688));
  if (config.has("moe_latent_size")) {
    experts.latent_size = config.size("moe_latent_size");
    experts.to_latent = "mixer.fc1_latent_proj";
    experts.from_latent = "mixer.fc2_latent_proj";
  }
  return experts;
}

/// A letter for each layer, as in `hybrid_override_pattern`.
std::string read_pattern(const Config& config, const char* key) {
  if (key == std::string_view("hybrid_override_pattern")) return config.text(key, "ME*-");
  const std::map<std::string, char> letters = {{"mamba", 'M'},     {"linear_attention", 'M'},
                                               {"attention", '*'}, {"full_attention", '*'},
                                               {"mlp", '-'},       {"moe", 'E'}};
  std::string pattern;
  for (const std::string& type : config.texts(key))
    pattern += letters.contains(type) ? letters.at(type) : '?';
  return pattern;
}

BlockSpec read_block(const Config& config, const char* key, char letter) {
  if (letter == 'M') return read_mamba(config);
  if (letter == '*') return read_attention(config);
  if (letter == 'E') return read_ungated_experts(config);
  if (letter != '-')
    config.refuse(key, "Lockstep implements mamba (M), attention (*), mlp (-) and moe (E)");
  MlpSpec mlp = ungated_mlp(config, "mixer", config.size("intermediate_size", 21504));
  mlp.norm = "norm";
  return mlp;
}

}  // namespace

ModelSpec nemotron_h(const FamilyInput& input) {
  const Config& config = input.config;
  ModelSpec spec;
  spec.hidden_size = config.size("hidden_size", 4096);
  spec.vocab_size = config.size("vocab_size", 131072);
  spec.context = config.size("max_position_embeddings", 4096);
  spec.context_is_a_limit = false;
  spec.norm.epsilon = static_cast<float>(config.positive("layer_norm_epsilon", 1e-5));
  spec.embedding = {"backbone.embeddings"};
  spec.tied_embeddings = config.flag("tie_word_embeddings", false);
  spec.decoder.prefix = "backbone.layers";
  spec.decoder.final_norm = "backbone.norm_f";

  const char* key = spelling(config, "layers_block_type",
                             spelling(config, "layer_types", "hybrid_override_pattern"));
  const std::string pattern = read_pattern(config, key);
  spec.decoder.layers = repeat_layer(static_cast<int>(pattern.size()), {});
  for (size_t index = 0; index < pattern.size(); ++index)
    spec.decoder.layers[index].blocks.push_back(read_block(config, key, pattern[index]));
  require_attention(config, key, spec);
  return spec;
}

}  // namespace lockstep::families
