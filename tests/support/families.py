"""A small random checkpoint of each model family."""

import json

import numpy as np

from tests.support import family_configs
from tests.support.checkpoints import save_safetensors, write_tokenizer
from tests.support.family_configs.keys import COMMON, LLAMA_KEYS

# Configs are written as short as they can be, so that each family's defaults are tested too.
GEMMA_KEYS = {**LLAMA_KEYS, "head_dim": 24}
GEMMA2_KEYS = {**GEMMA_KEYS, "sliding_window": 20, "query_pre_attn_scalar": 18}
GPT2_KEYS = {"n_embd": 96, "n_head": 6, "n_layer": 2}
T5_KEYS = {"d_model": 72, "d_kv": 16, "d_ff": 200, "num_heads": 5, "num_layers": 2}
T5_KEYS |= {"decoder_start_token_id": 2, "relative_attention_max_distance": 32}
LONGROPE = {
    "type": "longrope",
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0],
}

CONFIGS = {
    "mistral": {"model_type": "mistral", **LLAMA_KEYS, "sliding_window": 20},
    "qwen2": {"model_type": "qwen2", **LLAMA_KEYS, "use_sliding_window": True}
    | {"sliding_window": 20, "max_window_layers": 1},
    "qwen3": {"model_type": "qwen3", **LLAMA_KEYS, "head_dim": 24, "sliding_window": 20},
    "gemma": {"model_type": "gemma", **GEMMA_KEYS, "hidden_act": "gelu"},
    "gemma2": {"model_type": "gemma2", **GEMMA2_KEYS}
    | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0},
    "gemma3": {"model_type": "gemma3_text", **GEMMA2_KEYS, "sliding_window_pattern": 2}
    | {"rope_local_base_freq": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gpt2": {"model_type": "gpt2", **GPT2_KEYS, "scale_attn_by_inverse_layer_idx": True},
    "phi": {"model_type": "phi", **LLAMA_KEYS},
    "phi3": {"model_type": "phi3", **LLAMA_KEYS, "partial_rotary_factor": 0.75}
    | {"rope_scaling": LONGROPE, "original_max_position_embeddings": 64, "sliding_window": 50},
    "bloom": {"model_type": "bloom", "n_embed": 96, "n_head": 6, "n_layer": 2},
    "t5": {"model_type": "t5", **T5_KEYS},
    "flan-t5": {"model_type": "t5", **T5_KEYS, "num_decoder_layers": 3}
    | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "bart": {"model_type": "bart", "d_model": 96, "scale_embedding": True}
    | {"encoder_layers": 1, "encoder_attention_heads": 4, "encoder_ffn_dim": 260}
    | {"decoder_layers": 2, "decoder_attention_heads": 6, "decoder_ffn_dim": 200}
    | {"decoder_start_token_id": 2, "forced_bos_token_id": 0},
    "exaone": {"model_type": "exaone", "hidden_size": 96, "intermediate_size": 200}
    | {"num_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2, "rope_theta": 500.0}
    | {"layer_norm_epsilon": 1e-2, "activation_function": "silu", "tie_word_embeddings": False},
    "midm": {"model_type": "midm-bitext-S", "architectures": ["MidmLMHeadModel"], **GPT2_KEYS}
    | {"n_inner": 200, "rotary_percentage": 0.5, "scale_attn_by_inverse_layer_idx": True},
    **family_configs.CONFIGS,
}
ENCODER_DECODERS = ("t5", "flan-t5", "bart")


def _own_shapes(model_type):
    """For the two families that `transformers` lacks."""
    shapes = {"transformer.wte.weight": (419, 96), "transformer.ln_f.weight": (96,)}
    shapes["lm_head.weight"] = (419, 96)
    if model_type == "exaone":
        sizes = {"q": 96, "k": 32, "v": 32, "out": 96}
        layer = {f"attn.attention.{name}_proj": (rows, 96) for name, rows in sizes.items()}
        layer |= {"mlp.c_fc_0": (200, 96), "mlp.c_fc_1": (200, 96)}
    else:
        layer = {"attn.c_attn": (288, 96), "attn.c_proj": (96, 96), "mlp.c_fc": (400, 96)}
    layer |= {"mlp.c_proj": (96, 200), "ln_1": (96,), "ln_2": (96,)}
    for index in range(2):
        shapes |= {f"transformer.h.{index}.{name}.weight": s for name, s in layer.items()}
    if model_type != "exaone":
        shapes |= {name.replace("weight", "bias"): (96,) for name in shapes if ".ln_" in name}
    return shapes


def _shapes(folder, config):
    if own := family_configs.SHAPES.get(config["model_type"]):
        return own(config)
    if config["model_type"].startswith(("exaone", "midm")):
        return _own_shapes(config["model_type"])
    import torch
    from transformers import AutoConfig

    from tests.support.oracle import model_class

    settings = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = model_class(settings).from_config(settings)
    shapes = {name: tuple(value.shape) for name, value in model.named_parameters()}
    if config["model_type"] == "bart":
        shapes["final_logits_bias"] = (1, 419)
    if config.get("tie_word_embeddings") is False:
        shapes.setdefault("lm_head.weight", next(iter(shapes.values())))
    return shapes


def _random(rng, name, shape, model_type):
    if name.endswith("bias"):
        return rng.normal(0, 0.3, shape)
    if len(shape) == 1:
        return rng.uniform(0.5, 1.5, shape) - model_type.startswith(("gemma", "midm"))
    if "relative_attention_bias" in name:
        return rng.normal(0, 1, shape)
    unscaled_scores = model_type == "t5" and name.endswith(".q.weight")
    return rng.normal(0, (0.4 if unscaled_scores else 1.2) * shape[-1] ** -0.5, shape)


def write_family(folder, family, edit=None, **overrides):
    """Writes a bfloat16 checkpoint. `edit` may change the tensors."""
    config = CONFIGS[family]
    if "text_config" in config:  # The overrides are the text model's.
        config = config | {"text_config": COMMON | config["text_config"] | overrides}
    else:
        config = COMMON | config | overrides
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    rng = np.random.default_rng(0)
    shapes = _shapes(folder, config)
    tensors = {name: _random(rng, name, s, config["model_type"]) for name, s in shapes.items()}
    if publish := family_configs.EDITS.get(family):
        publish(tensors, rng)
    if edit:
        edit(tensors)
    save_safetensors(folder / "model.safetensors", tensors, "bfloat16")
    write_tokenizer(folder, config.get("text_config", config)["vocab_size"])
    return folder
