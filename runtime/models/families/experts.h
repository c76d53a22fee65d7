#pragma once

// What the families that have experts share.

#include "runtime/models/families/families.h"

namespace lockstep::families {

struct ExpertDefaults {
  int count = 0;
  int active = 0;
  int width = 0;
  const char* width_key = "moe_intermediate_size";
  const char* active_key = "num_experts_per_tok";
};

/// The sizes, with the usual names and a softmax router that renormalises. The count is under
/// `n_routed_experts`, `num_experts` or `num_local_experts`.
ExpertsSpec read_experts(const Config& config, const ExpertDefaults& defaults);
/// Puts experts in the place of a layer's MLP, with its norms and its activation.
void replace_mlp(LayerSpec& layer, ExpertsSpec experts);
void replace_mlps(ModelSpec& spec, const ExpertsSpec& experts);
/// Refuses a key that has another value than the only one that the family implements.
void require_text(const Config& config, const std::string& key, const std::string& only);

struct DeepSeekDefaults {
  ExpertDefaults experts;
  int groups = 1;
  int kept_groups = 1;
  double scale = 1;
  bool renormalise = true;
  int shared = 1;        ///< `n_shared_experts`
  int dense_layers = 1;  ///< `first_k_dense_replace`
  /// DeepSeek V2's router: a softmax with no bias, and by `topk_method` groups by their best.
  bool softmax = false;
};

/// The sizes, the router and the shared expert of DeepSeek, GLM, Kimi and Nemotron, under `module`.
ExpertsSpec read_deepseek_experts(const Config& config, const DeepSeekDefaults& defaults,
                                  const std::string& module = "mlp");
/// Gives those to the layers that `mlp_layer_types` calls sparse, or else to those that
/// `first_k_dense_replace` and `moe_layer_freq` pick.
void add_deepseek_experts(const Config& config, const DeepSeekDefaults& defaults, ModelSpec& spec);

struct QwenExpertDefaults {
  ExpertDefaults experts;
  int shared_width = 0;      ///< With 0, the family has no shared expert.
  bool renormalise = false;  ///< `norm_topk_prob`
  /// With these, the family ignores that key, or `mlp_only_layers` and `decoder_sparse_step`.
  bool always_renormalises = false;
  bool always_sparse = false;
};

/// Gives Qwen's experts to the layers that are not left dense.
void add_qwen_experts(const Config& config, const QwenExpertDefaults& defaults, ModelSpec& spec);

}  // namespace lockstep::families
