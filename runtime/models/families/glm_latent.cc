// The GLM families that have latent attention.

#include "runtime/models/families/deepseek.h"

namespace lockstep::families {

ModelSpec glm4_moe_lite(const FamilyInput& input) {
  constexpr LatentDefaults kDefaults{
      .sizes = {.vocab_size = 154880,
                .hidden_size = 2048,
                .mlp_width = 10240,
                .layers = 47,
                .heads = 20,
                .positions = 202752,
                .epsilon = 1e-5},
      .experts = {.experts = {.count = 64, .active = 4, .width = 1536}, .scale = 1.8},
      .query_rank = 768,
      .plain_dim = 192,
      .value_dim = 256};
  return like_deepseek(input, kDefaults);
}

ModelSpec glm_moe_dsa(const FamilyInput& input) {
  constexpr LatentDefaults kDefaults{
      .sizes = {.vocab_size = 154880,
                .hidden_size = 6144,
                .mlp_width = 12288,
                .layers = 78,
                .heads = 64,
                .positions = 202752,
                .epsilon = 1e-5},
      .experts = {.experts = {.count = 256, .active = 8, .width = 2048},
                  .scale = 2.5,
                  .dense_layers = 3},
      .query_rank = 2048,
      .plain_dim = 192,
      .value_dim = 256,
      .indexed = true};
  ModelSpec spec = like_deepseek(input, kDefaults);
  add_indexers(input.config, 32, true, spec);
  return spec;
}

}  // namespace lockstep::families
