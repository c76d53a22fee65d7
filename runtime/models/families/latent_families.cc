#include "runtime/models/families/deepseek.h"

namespace lockstep::families {

std::vector<Family> with_latents() {
  return {{"deepseek_v2", "DeepseekV2ForCausalLM", deepseek_v2},
          {"deepseek_v3", "DeepseekV3ForCausalLM", deepseek_v3},
          {"kimi_k2", "DeepseekV3ForCausalLM", deepseek_v3},
          {"deepseek_v32", "DeepseekV32ForCausalLM", deepseek_v32},
          {"glm4_moe_lite", "Glm4MoeLiteForCausalLM", glm4_moe_lite},
          {"glm_moe_dsa", "GlmMoeDsaForCausalLM", glm_moe_dsa}};
}

}  // namespace lockstep::families
