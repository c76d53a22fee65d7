#include "runtime/models/families/recurrent.h"

namespace lockstep::families {

std::vector<Family> with_state() {
  return {{"qwen3_next", "Qwen3NextForCausalLM", qwen3_next},
          {"qwen3_5_text", "Qwen3_5ForCausalLM", qwen3_5},
          {"qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", qwen3_5_moe},
          {"nemotron_h", "NemotronHForCausalLM", nemotron_h}};
}

}  // namespace lockstep::families
