#pragma once

// Each family turns its config.json into a ModelSpec. A key that is left out takes the default
// that `transformers` has for the family.
//
// Name the type of a struct that stands inside another's braces. Without it, g++ 12 destroys its
// members twice if a later initialiser throws, as reading any key may.

#include <functional>
#include <string>
#include <vector>

#include "runtime/models/model_spec.h"

namespace lockstep {

struct FamilyInput {
  const Config& config;
  int max_model_len = 0;
};

namespace families {

ModelSpec llama(const FamilyInput& input);
ModelSpec mistral(const FamilyInput& input);
ModelSpec ministral3(const FamilyInput& input);
ModelSpec granite(const FamilyInput& input);
ModelSpec smollm3(const FamilyInput& input);
ModelSpec olmo3(const FamilyInput& input);
ModelSpec qwen2(const FamilyInput& input);
ModelSpec qwen3(const FamilyInput& input);
ModelSpec qwen3_vl(const FamilyInput& input);
ModelSpec phi(const FamilyInput& input);
ModelSpec phi3(const FamilyInput& input);
ModelSpec exaone(const FamilyInput& input);
ModelSpec gemma(const FamilyInput& input);
ModelSpec gemma2(const FamilyInput& input);
ModelSpec gemma3(const FamilyInput& input);
ModelSpec gemma4(const FamilyInput& input);
ModelSpec gpt2(const FamilyInput& input);
ModelSpec midm(const FamilyInput& input);
ModelSpec bloom(const FamilyInput& input);
ModelSpec t5(const FamilyInput& input);
ModelSpec bart(const FamilyInput& input);

ModelSpec mixtral(const FamilyInput& input);
ModelSpec minimax_m2(const FamilyInput& input);
ModelSpec qwen2_moe(const FamilyInput& input);
ModelSpec qwen3_moe(const FamilyInput& input);
ModelSpec qwen3_vl_moe(const FamilyInput& input);
ModelSpec granite_moe(const FamilyInput& input);
ModelSpec glm4_moe(const FamilyInput& input);
ModelSpec gpt_oss(const FamilyInput& input);

ModelSpec qwen3_next(const FamilyInput& input);
ModelSpec qwen3_5(const FamilyInput& input);
ModelSpec qwen3_5_moe(const FamilyInput& input);
ModelSpec nemotron_h(const FamilyInput& input);

ModelSpec deepseek_v2(const FamilyInput& input);
ModelSpec deepseek_v3(const FamilyInput& input);
ModelSpec deepseek_v32(const FamilyInput& input);
ModelSpec glm4_moe_lite(const FamilyInput& input);
ModelSpec glm_moe_dsa(const FamilyInput& input);

/// The defaults of a family that uses Llama's keys. A size of 0 follows from the others.
struct LlamaDefaults {
  int vocab_size = 32000;
  int hidden_size = 4096;
  int mlp_width = 11008;
  int layers = 32;
  int heads = 32;
  int kv_heads = 0;
  int head_dim = 0;
  int positions = 2048;
  double epsilon = 1e-6;
  bool tied = false;
  const char* activation = "silu";
  double rotary_base = 10000;
  std::optional<double> rotary_share;
  const char* layers_key = "num_hidden_layers";
  const char* epsilon_key = "rms_norm_eps";
  const char* activation_key = "hidden_act";
};

/// Llama's arithmetic and tensor names, without biases or windows, for a family to adjust.
ModelSpec like_llama(const FamilyInput& input, const LlamaDefaults& defaults);
/// Gives every projection of attention a bias if `attention_bias` says so.
void read_attention_bias(const Config& config, ModelSpec& spec);
void set_window_everywhere(const Config& config, int fallback, ModelSpec& spec);
/// Normalises each query head and key head, or with `across` all of a token's at once.
void add_head_norms(ModelSpec& spec, bool across = false);
/// Adds the RoPE of the layers with a window, whose base is under `base_key`.
void add_local_rotary(const FamilyInput& input, const char* base_key, double base, ModelSpec& spec);

Activation read_activation(const Config& config, const std::string& key, const std::string& name);
/// 1 / sqrt(head size). Checks the shape too.
float usual_scale(const AttentionShape& shape);
std::vector<LayerSpec> repeat_layer(int count, std::vector<BlockSpec> blocks);
/// Heads that divide the hidden size among them, each with keys of its own.
AttentionShape even_heads(int hidden_size, int heads);
/// Adds RoPE for the basis's head size, and gives it to the layers that `turns` picks. Those with
/// other sizes get their own.
void add_rotary(const Config& config, RotaryBasis basis, ModelSpec& spec,
                const std::function<bool(const AttentionSpec&)>& turns = {});
/// The value of `sliding_window`, where null is none.
int read_window(const Config& config, int fallback);
/// Gives `window` to the layers that `layer_types` names, or without it to those that `usual`
/// picks.
void set_windows(const Config& config, int window, const std::function<bool(int)>& usual,
                 StackSpec& stack);
/// Refuses a key that is true.
void require_off(const Config& config, const std::string& key);

}  // namespace families
}  // namespace lockstep
