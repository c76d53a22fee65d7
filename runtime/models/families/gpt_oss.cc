#include "runtime/models/families/experts.h"

namespace lockstep::families {

ModelSpec gpt_oss(const FamilyInput& input) {
  const Config config = input.config.over(Config::parse(
      R"({"attention_bias": true,
          "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false,
                              "original_max_position_embeddings": 4096}})",
      "the defaults"));
  ModelSpec spec = like_llama({config, input.max_model_len}, {.vocab_size = 201088,
                                                              .hidden_size = 2880,
                                                              .mlp_width = 2880,
                                                              .layers = 36,
                                                              .heads = 64,
                                                              .kv_heads = 8,
                                                              .head_dim = 64,
                                                              .positions = 131072,
                                                              .epsilon = 1e-5,
                                                              .rotary_base = 150000});
  spec.overflows_float16 = true;
  const auto sliding = [](int layer) { return layer % 2 == 0; };
  set_windows(config, read_window(config, 128), sliding, spec.decoder);
  read_attention_bias(config, spec);
  for (AttentionSpec& attention : each<AttentionSpec>(spec.decoder))
    attention.sinks = "self_attn.sinks";

  ExpertsSpec experts = read_experts(config, {128, 4, 2880, "intermediate_size"});
  experts.router.name = "mlp.router";
  experts.router.bias = experts.bias = true;
  experts.names.usually_fused = true;
  experts.names.interleaved = true;
  experts.swiglu_limit = static_cast<float>(config.positive("swiglu_limit", 7));
  experts.swiglu_alpha = static_cast<float>(config.positive("swiglu_alpha", 1.702));
  replace_mlps(spec, experts);
  return spec;
}

}  // namespace lockstep::families
