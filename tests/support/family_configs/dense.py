"""Dense families, whose options each change the arithmetic."""

from tests.support.family_configs.keys import LLAMA_KEYS

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
MINISTRAL3_ROPE = YARN | {"rope_theta": 1e4, "llama_4_scaling_beta": 0.3}
MINISTRAL3 = {"model_type": "ministral3", **LLAMA_KEYS, "head_dim": 24}
MINISTRAL3 |= {"rope_parameters": MINISTRAL3_ROPE | {"mscale": 1.0, "mscale_all_dim": 1.0}}
GRANITE_KEYS = {"embedding_multiplier": 6.0, "residual_multiplier": 0.4}
GRANITE_KEYS |= {"attention_multiplier": 0.15, "logits_scaling": 1.5}
GEMMA4 = {"model_type": "gemma4_text", **LLAMA_KEYS, "head_dim": 16, "global_head_dim": 32}
GEMMA4 |= {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4_DENSE = GEMMA4 | {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 5.0}
GEMMA4_DENSE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}

CONFIGS = {
    "ministral3": MINISTRAL3,
    "granite": {"model_type": "granite", **LLAMA_KEYS, **GRANITE_KEYS},
    "smollm3": {"model_type": "smollm3", **LLAMA_KEYS, "no_rope_layers": [1, 0]}
    | {"use_sliding_window": True, "sliding_window": 20},
    "olmo3": {"model_type": "olmo3", **LLAMA_KEYS, "sliding_window": 20, "rope_scaling": YARN}
    | {"layer_types": ["sliding_attention", "full_attention"]},
    "gemma4": GEMMA4_DENSE,
    "gemma4-moe": GEMMA4_DENSE
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 40},
    "gemma4-edge": GEMMA4
    | {"num_hidden_layers": 4, "layer_types": 2 * GEMMA4["layer_types"], "num_kv_shared_layers": 2}
    | {"hidden_size_per_layer_input": 136, "vocab_size_per_layer_input": 419}
    | {"use_double_wide_mlp": True},
}


def as_gemma4(tensors, rng):
    """Its norms are not plus one, and its scores are not scaled. Each layer has a scalar."""
    for name in list(tensors):
        if tensors[name].ndim == 1 and not name.endswith("bias"):
            tensors[name] = rng.uniform(0.5, 1.5, tensors[name].shape)
        if name.endswith("router.scale"):
            tensors[name] *= 20  # So that the experts' weights differ.
        if name.endswith("q_norm.weight"):
            tensors[name] *= 0.25
            scalar = name.replace("self_attn.q_norm.weight", "layer_scalar")
            tensors[scalar] = rng.uniform(0.6, 1.2, 1)


EDITS = dict.fromkeys(("gemma4", "gemma4-moe", "gemma4-edge"), as_gemma4)
SHAPES = {}
LOGITS = {}
