"""The families with experts. Their widths have a short last unit, and leave some ranks none.

Where two scores nearly tie, bfloat16 may choose another expert than float32. With these sizes, no
such choice weighs enough to fail the tests under the emulator.
"""

import re

import numpy as np

from tests.support.family_configs.dense import GRANITE_KEYS, YARN
from tests.support.family_configs.keys import LLAMA_KEYS

FEW = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN = {**LLAMA_KEYS, "num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 136}
WINDOW = {"use_sliding_window": True, "sliding_window": 20}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
VISION |= {"out_hidden_size": 96, "num_position_embeddings": 4, "deepstack_visual_indexes": []}
VL_ROPE = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}

CONFIGS = {
    "mixtral": {"model_type": "mixtral", **LLAMA_KEYS, **FEW, "sliding_window": 20},
    "qwen2_moe": {"model_type": "qwen2_moe", **QWEN, **WINDOW, "mlp_only_layers": [0]}
    | {"shared_expert_intermediate_size": 264},
    # Two ranks hold whole experts, and three hold slices.
    "qwen3_moe": {"model_type": "qwen3_moe", **QWEN, **WINDOW, "head_dim": 24, "num_experts": 34}
    | {"decoder_sparse_step": 2, "norm_topk_prob": True},
    "qwen3_vl_moe": {"model_type": "qwen3_vl_moe", "vision_config": VISION}
    | {"text_config": QWEN | {"rope_scaling": VL_ROPE, "tie_word_embeddings": False}},
    "granitemoe": {"model_type": "granitemoe", **LLAMA_KEYS, **FEW, **GRANITE_KEYS},
    "glm4_moe": {"model_type": "glm4_moe", **LLAMA_KEYS, "attention_bias": True}
    | {"use_qk_norm": True, "n_routed_experts": 12, "num_experts_per_tok": 4, "n_group": 4}
    | {"topk_group": 2, "moe_intermediate_size": 72, "n_shared_experts": 2}
    | {"routed_scaling_factor": 1.5},
    "minimax_m2": {"model_type": "minimax_m2", **LLAMA_KEYS, **FEW, "head_dim": 24}
    | {"rotary_dim": 14},
    "gpt_oss": {"model_type": "gpt_oss", **LLAMA_KEYS, **FEW, "head_dim": 16}
    | {"sliding_window": 20, "swiglu_limit": 1.5, "rope_scaling": YARN | {"truncate": False}}
    | {"num_experts_per_tok": 3},
}


def rename(tensors, pattern, replacement):
    for name in list(tensors):
        tensors[re.sub(pattern, replacement, name)] = tensors.pop(name)


def take_apart(tensors, _rng=None, names=("gate_proj", "up_proj", "down_proj")):
    """Gives each expert tensors of its own, where `transformers` holds one for all."""
    for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
        prefix = name.removesuffix("gate_up_proj")
        stacks = (*np.split(tensors.pop(name), 2, axis=1), tensors.pop(prefix + "down_proj"))
        for own, stack in zip(names, stacks, strict=True):
            tensors |= {f"{prefix}{i}.{own}.weight": matrix for i, matrix in enumerate(stack)}


def add_choice_bias(tensors, rng, place="gate."):
    for name in [name for name in tensors if name.endswith(".gate.weight")]:
        bias = name.removesuffix("gate.weight") + place + "e_score_correction_bias"
        tensors[bias] = rng.normal(0, 0.2, len(tensors[name]))


def as_mixtral(tensors, _rng):
    take_apart(tensors, names=("w1", "w3", "w2"))
    rename(tensors, r"\.mlp\.", ".block_sparse_moe.")


def as_minimax(tensors, rng):
    as_mixtral(tensors, rng)
    add_choice_bias(tensors, rng, place="")


def as_glm(tensors, rng):
    take_apart(tensors)
    add_choice_bias(tensors, rng)


def as_granite(tensors, _rng):
    rename(tensors, r"experts\.gate_up_proj", "input_linear.weight")
    rename(tensors, r"experts\.down_proj", "output_linear.weight")
    rename(tensors, r"router\.weight", "router.layer.weight")


def transpose_experts(tensors, _rng):
    tensors |= {name: each.swapaxes(1, 2) for name, each in tensors.items() if ".experts." in name}


EDITS = {
    "mixtral": as_mixtral,
    "qwen2_moe": take_apart,
    "qwen3_moe": take_apart,
    "qwen3_vl_moe": transpose_experts,
    "granitemoe": as_granite,
    "glm4_moe": as_glm,
    "minimax_m2": as_minimax,
}
SHAPES = {}
LOGITS = {}
