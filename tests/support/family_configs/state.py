"""The families with a recurrent state."""

from tests.support.family_configs.experts import VISION, add_choice_bias, rename, take_apart
from tests.support.family_configs.keys import LLAMA_KEYS

# Three ranks share a key head, and split Mamba's groups. No head fills whole vectors.
DELTA_NET = {**LLAMA_KEYS, "head_dim": 32, "num_hidden_layers": 3, "full_attention_interval": 2}
DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
DELTA_NET |= {"linear_key_head_dim": 12, "linear_value_head_dim": 20}
# Early on a head may give nearly nothing, and with less its norm would magnify bfloat16's errors.
DELTA_NET |= {"rms_norm_eps": 1e-3}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25}
MROPE |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
QWEN_EXPERTS |= {"shared_expert_intermediate_size": 136}
NEMOTRON = {"model_type": "nemotron_h", **LLAMA_KEYS, "head_dim": 16, "num_hidden_layers": 4}
NEMOTRON |= {"mamba_num_heads": 6, "mamba_head_dim": 20, "n_groups": 2, "ssm_state_size": 12}
NEMOTRON |= {"chunk_size": 16, "hybrid_override_pattern": "M*-M", "time_step_limit": [0.05, 1.5]}
NEMOTRON_EXPERTS = {"hybrid_override_pattern": "ME*M", "n_routed_experts": 6}
NEMOTRON_EXPERTS |= {"moe_intermediate_size": 40, "moe_shared_expert_intermediate_size": 136}
NEMOTRON_EXPERTS |= {"routed_scaling_factor": 1.5, "moe_latent_size": 48}


def wrapped(model_type, **keys):
    text = {"model_type": f"{model_type}_text", **DELTA_NET, "rope_parameters": MROPE, **keys}
    return {"model_type": model_type, "text_config": text, "vision_config": VISION}


CONFIGS = {
    "qwen3_5": wrapped("qwen3_5"),
    "nemotron_h": NEMOTRON,
    "qwen3_5_moe": wrapped("qwen3_5_moe", **QWEN_EXPERTS),
    "qwen3_next": {"model_type": "qwen3_next", **DELTA_NET, **QWEN_EXPERTS, "mlp_only_layers": [0]},
    "nemotron_h-moe": NEMOTRON | NEMOTRON_EXPERTS,
}


def settle(tensors, rng):
    """Some heads decay so slowly that a wrong state shows a hundred tokens later.

    Where two scores nearly tie, bfloat16 may choose another expert than float32, and the state
    carries that on. So the routed experts are faint, though far above the tolerance in float32.
    """
    for name, values in tensors.items():
        if name.endswith("A_log"):
            tensors[name] = rng.uniform(-5, 0, values.shape)
        if name.endswith(".experts.down_proj"):
            tensors[name] = values / 8


def as_qwen3_5(tensors, rng):
    """Its norms are plus one, but for the delta-net's own."""
    settle(tensors, rng)
    for name in tensors:
        if name.endswith("norm.weight") and "linear_attn" not in name:
            tensors[name] -= 1


def as_qwen3_next(tensors, rng):
    as_qwen3_5(tensors, rng)
    take_apart(tensors)


def as_nemotron_h(tensors, rng):
    settle(tensors, rng)
    add_choice_bias(tensors, rng)
    for name in [name for name in tensors if ".experts." in name]:
        prefix, _, part = name.rpartition(".")
        tensors |= {f"{prefix}.{i}.{part}.weight": own for i, own in enumerate(tensors.pop(name))}
    rename(tensors, r"^model\.", "backbone.")


EDITS = {"qwen3_5": as_qwen3_5, "qwen3_5_moe": as_qwen3_5, "qwen3_next": as_qwen3_next}
EDITS |= {"nemotron_h": as_nemotron_h, "nemotron_h-moe": as_nemotron_h}
SHAPES = {}
LOGITS = {}
