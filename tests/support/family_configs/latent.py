"""The families with latent attention."""

from tests.support.family_configs.experts import add_choice_bias, rename, take_apart

LATENT_KEYS = {
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 6,
    "q_lora_rank": 40,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
}
DEEPSEEK_KEYS = {**LATENT_KEYS, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 64, "mscale": 1.0}
# With few heads, ReLU makes ties, which `transformers` breaks by no rule.
INDEXER_KEYS = {"index_topk": 40, "index_n_heads": 20, "index_head_dim": 16}
VISION_KEYS = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pos_emb_height": 2,
    "pos_emb_width": 2,
}

CONFIGS = {
    "deepseek_v2": {"model_type": "deepseek_v2", **DEEPSEEK_KEYS, "q_lora_rank": None}
    | {"topk_method": "group_limited_greedy", "max_position_embeddings": 2560}
    | {"rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    "deepseek_v3": {"model_type": "deepseek_v3", **DEEPSEEK_KEYS, "max_position_embeddings": 2560}
    | {"rope_scaling": YARN | {"mscale_all_dim": 0.5}},
    "glm4_moe_lite": {"model_type": "glm4_moe_lite", **LATENT_KEYS, "v_head_dim": 40},
    "kimi_k25": {"model_type": "kimi_k25", "tie_word_embeddings": False}
    | {"text_config": {"model_type": "kimi_k2", **DEEPSEEK_KEYS, "n_group": 1, "topk_group": 1}}
    | {"vision_config": VISION_KEYS, "projection_hidden_size": 16},
    "deepseek_v32": {"model_type": "deepseek_v32", **DEEPSEEK_KEYS, **INDEXER_KEYS},
    "glm_moe_dsa": {"model_type": "glm_moe_dsa", **LATENT_KEYS, **INDEXER_KEYS}
    | {"num_hidden_layers": 4, "index_topk_pattern": "FSFS"},
}


def _shrink(tensors, ending, factor):
    """Rounding to bfloat16 can turn a close choice, so no expert or key may count for much."""
    for name in tensors:
        if name.endswith(ending):
            tensors[name] /= factor


def _as_deepseek_v3(tensors, rng):
    _shrink(tensors, ".experts.down_proj", 8)
    take_apart(tensors)
    add_choice_bias(tensors, rng)


def _with_an_indexer(tensors, rng):
    _shrink(tensors, ".q_b_proj.weight", 4)
    tensors["model.embed_tokens.weight"] *= 8
    _as_deepseek_v3(tensors, rng)


def _as_kimi_k25(tensors, rng):
    _as_deepseek_v3(tensors, rng)
    rename(tensors, r"^model\.language_model\.", "language_model.model.")
    rename(tensors, r"^lm_head", "language_model.lm_head")


EDITS = dict.fromkeys(CONFIGS, _as_deepseek_v3)
EDITS |= {"deepseek_v2": take_apart, "kimi_k25": _as_kimi_k25}
EDITS |= {"deepseek_v32": _with_an_indexer, "glm_moe_dsa": _with_an_indexer}
SHAPES = {}
LOGITS = {}
