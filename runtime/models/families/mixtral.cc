// Mixtral, and MiniMax M2, which has its names.

#include "runtime/models/families/experts.h"

namespace lockstep::families {
namespace {

ExpertsSpec like_mixtral(const Config& config, int count, int active, int width) {
  ExpertsSpec experts = read_experts(config, {count, active, width, "intermediate_size"});
  experts.router.name = "block_sparse_moe.gate";
  experts.names = ExpertNames{.prefix = "block_sparse_moe.experts",
                              .gate = "w1",
                              .up = "w3",
                              .down = "w2",
                              .fused_in = "",
                              .fused_down = ""};
  return experts;
}

}  // namespace

ModelSpec mixtral(const FamilyInput& input) {
  ModelSpec spec = like_llama(input, {.mlp_width = 14336,
                                      .kv_heads = 8,
                                      .positions = 131072,
                                      .epsilon = 1e-5,
                                      .rotary_base = 1e6});
  set_window_everywhere(input.config, 0, spec);
  replace_mlps(spec, like_mixtral(input.config, 8, 2, 14336));
  return spec;
}

ModelSpec minimax_m2(const FamilyInput& input) {
  const Config& config = input.config;
  const int head_dim = config.size("head_dim", 128);
  const int turning = config.size("rotary_dim", head_dim);
  if (turning > head_dim || turning % 2 != 0) {
    config.refuse("rotary_dim", "it must be even, and at most head_dim");
  }
  ModelSpec spec = like_llama(input, {.vocab_size = 200064,
                                      .hidden_size = 3072,
                                      .mlp_width = 1536,
                                      .layers = 62,
                                      .heads = 48,
                                      .kv_heads = 8,
                                      .head_dim = 128,
                                      .positions = 196608,
                                      .rotary_base = 5e6,
                                      // The share's product with the head's size is rounded down.
                                      .rotary_share = std::min(1.0, (turning + 0.5) / head_dim)});
  // The maker's code reads these, and `transformers` assumes what the maker publishes.
  for (const char* key : {"use_qk_norm", "use_routing_bias"}) {
    if (!config.flag(key, true)) config.refuse(key, "Lockstep implements only true");
  }
  require_text(config, "qk_norm_type", "per_layer");
  require_text(config, "scoring_func", "sigmoid");
  if (config.number("shared_intermediate_size", 0) != 0) {
    config.refuse("shared_intermediate_size", "in this family, Lockstep implements only 0");
  }
  if (config.has("sliding_window")) config.refuse("sliding_window", "this family has no window");
  for (const int type : config.integers("attn_type_list")) {
    if (type != 1) config.refuse("attn_type_list", "Lockstep implements only full attention, 1");
  }
  add_head_norms(spec, true);
  ExpertsSpec experts = like_mixtral(config, 256, 8, 1536);
  experts.router.sigmoid = true;
  experts.router.choice_bias = "block_sparse_moe.e_score_correction_bias";
  replace_mlps(spec, experts);
  return spec;
}

}  // namespace lockstep::families
