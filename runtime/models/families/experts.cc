#include "runtime/models/families/experts.h"

#include <algorithm>

#include "kernels/expert_kernels.h"

namespace lockstep::families {
namespace {

constexpr int kMostWidth = 1 << 19;

const char* count_key(const Config& config) {
  if (config.has("n_routed_experts")) return "n_routed_experts";
  return config.has("num_experts") ? "num_experts" : "num_local_experts";
}

/// A number of things that may be 0, as null is.
int count_or(const Config& config, const char* key, int fallback) {
  if (config.has(key)) return config[key].as_count();
  return config.is_null(key) ? 0 : fallback;
}

MlpSpec shared_expert(const std::string& prefix, int width) {
  return {.width = width,
          .gate = prefix + ".gate_proj",
          .up = prefix + ".up_proj",
          .down = prefix + ".down_proj"};
}

void read_groups(const Config& config, const DeepSeekDefaults& defaults, ExpertsSpec& experts) {
  RouterSpec& router = experts.router;
  router.groups = config.size("n_group", defaults.groups);
  router.kept_groups = config.size("topk_group", defaults.kept_groups);
  const int least = router.groups_by_two && router.groups > 1 ? 2 : 1;
  if (experts.count % router.groups != 0 || experts.count / router.groups < least) {
    config.refuse("n_group", fmt::format("it must divide the {} experts into groups of {} or more",
                                         experts.count, least));
  }
  if (router.kept_groups > router.groups ||
      router.kept_groups * (experts.count / router.groups) < experts.active) {
    config.refuse(
        "topk_group",
        fmt::format("it must be at most n_group, and leave {} experts to choose", experts.active));
  }
}

}  // namespace

ExpertsSpec read_experts(const Config& config, const ExpertDefaults& defaults) {
  ExpertsSpec experts;
  experts.count = config.size(count_key(config), defaults.count);
  experts.active = config.size(defaults.active_key, defaults.active);
  experts.width = config.size(defaults.width_key, defaults.width);
  for (const auto& [layer, own] : config.section("per_layer_config").members()) {
    if (own.has(defaults.width_key))
      own.refuse(defaults.width_key, "Lockstep implements only experts that are alike");
  }
  if (experts.count > kMostExperts) {
    config.refuse(count_key(config), fmt::format("Lockstep takes up to {} experts", kMostExperts));
  }
  if (experts.active > std::min(experts.count, kMostActiveExperts)) {
    config.refuse(defaults.active_key,
                  fmt::format("Lockstep chooses up to {} experts, and there are {}",
                              kMostActiveExperts, experts.count));
  }
  if (experts.width > kMostWidth) {
    config.refuse(defaults.width_key, fmt::format("Lockstep takes up to {}", kMostWidth));
  }
  return experts;
}

void replace_mlp(LayerSpec& layer, ExpertsSpec experts) {
  BlockSpec& block = *std::ranges::find_if(
      layer.blocks, [](const BlockSpec& spec) { return std::holds_alternative<MlpSpec>(spec); });
  const auto& mlp = std::get<MlpSpec>(block);
  experts.norm = mlp.norm;
  experts.post_norm = mlp.post_norm;
  experts.activation = experts.shared.activation = mlp.activation;
  block = std::move(experts);
}

void replace_mlps(ModelSpec& spec, const ExpertsSpec& experts) {
  for (LayerSpec& layer : spec.decoder.layers) replace_mlp(layer, experts);
}

void require_text(const Config& config, const std::string& key, const std::string& only) {
  if (config.text(key, only) != only)
    config.refuse(key, "in this family, Lockstep implements only " + only);
}

ExpertsSpec read_deepseek_experts(const Config& config, const DeepSeekDefaults& defaults,
                                  const std::string& module) {
  ExpertsSpec experts = read_experts(config, defaults.experts);
  experts.names.prefix = module + ".experts";
  experts.names.fused_in = module + ".experts.gate_up_proj";
  experts.names.fused_down = module + ".experts.down_proj";
  RouterSpec& router = experts.router;
  router.name = module + ".gate";
  router.sigmoid = router.groups_by_two = !defaults.softmax;
  if (router.sigmoid) router.choice_bias = router.name + ".e_score_correction_bias";
  router.renormalise = config.flag("norm_topk_prob", defaults.renormalise);
  router.scale = static_cast<float>(config.positive("routed_scaling_factor", defaults.scale));

  require_text(config, "scoring_func", router.sigmoid ? "sigmoid" : "softmax");
  const std::string method = config.text("topk_method", router.sigmoid ? "noaux_tc" : "greedy");
  if (method == (router.sigmoid ? "noaux_tc" : "group_limited_greedy")) {
    read_groups(config, defaults, experts);
  } else if (router.sigmoid || method != "greedy") {
    config.refuse("topk_method",
                  fmt::format("in this family, Lockstep implements {}",
                              router.sigmoid ? "noaux_tc" : "greedy and group_limited_greedy"));
  }
  if (defaults.softmax && router.renormalise) {
    config.refuse("norm_topk_prob", "in this family, Lockstep implements only false");
  }

  const int shared = count_or(config, "n_shared_experts", defaults.shared);
  if (shared > kMostWidth / experts.width) config.refuse("n_shared_experts", "it is too large");
  experts.shared = shared_expert(module + ".shared_experts", shared * experts.width);
  return experts;
}

void add_deepseek_experts(const Config& config, const DeepSeekDefaults& defaults, ModelSpec& spec) {
  const ExpertsSpec experts = read_deepseek_experts(config, defaults);
  std::vector<LayerSpec>& layers = spec.decoder.layers;
  const std::vector<std::string> types = config.texts("mlp_layer_types");
  if (!types.empty() && std::ranges::count(types, "dense") + std::ranges::count(types, "sparse") !=
                            std::max(std::ssize(layers), std::ssize(types))) {
    config.refuse("mlp_layer_types",
                  fmt::format("it must say dense or sparse for each of {} layers", layers.size()));
  }
  const int first = count_or(config, "first_k_dense_replace", defaults.dense_layers);
  const int period = config.size("moe_layer_freq", 1);
  for (int index = 0; index < std::ssize(layers); ++index) {
    if (types.empty() ? index >= first && index % period == 0 : types[index] == "sparse")
      replace_mlp(layers[index], experts);
  }
}

void add_qwen_experts(const Config& config, const QwenExpertDefaults& defaults, ModelSpec& spec) {
  if (!defaults.always_sparse && config.number(count_key(config), 1) == 0) return;
  ExpertsSpec experts = read_experts(config, defaults.experts);
  experts.router.renormalise =
      defaults.always_renormalises || config.flag("norm_topk_prob", defaults.renormalise);
  if (defaults.shared_width > 0) {
    experts.shared = shared_expert(
        "mlp.shared_expert", config.size("shared_expert_intermediate_size", defaults.shared_width));
    experts.shared_gate = "mlp.shared_expert_gate";
  }
  const std::vector<int> dense = config.integers("mlp_only_layers");
  const int period = config.size("decoder_sparse_step", 1);
  for (int index = 0; index < std::ssize(spec.decoder.layers); ++index) {
    if (defaults.always_sparse ||
        (std::ranges::count(dense, index) == 0 && (index + 1) % period == 0)) {
      replace_mlp(spec.decoder.layers[index], experts);
    }
  }
}

}  // namespace lockstep::families
