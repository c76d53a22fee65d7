#include "runtime/models/families/experts.h"

namespace lockstep::families {

std::vector<Family> with_experts() {
  return {{"mixtral", "MixtralForCausalLM", mixtral},
          {"qwen2_moe", "Qwen2MoeForCausalLM", qwen2_moe},
          {"qwen3_moe", "Qwen3MoeForCausalLM", qwen3_moe},
          {"qwen3_vl_moe_text", "Qwen3VLMoeTextModel", qwen3_vl_moe},
          {"granitemoe", "GraniteMoeForCausalLM", granite_moe},
          {"glm4_moe", "Glm4MoeForCausalLM", glm4_moe},
          {"minimax_m2", "MiniMaxM2ForCausalLM", minimax_m2},
          {"gpt_oss", "GptOssForCausalLM", gpt_oss}};
}

}  // namespace lockstep::families
