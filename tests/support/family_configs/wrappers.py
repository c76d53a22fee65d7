"""The text models inside multimodal checkpoints, each beside a tiny tower."""

from tests.support.family_configs import dense
from tests.support.family_configs.keys import LLAMA_KEYS

TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2, "patch_size": 2}
GEMMA3 = {"model_type": "gemma3_text", **LLAMA_KEYS, "head_dim": 24, "sliding_window": 20}
GEMMA3 |= {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
MISTRAL = {"model_type": "mistral", **LLAMA_KEYS, "head_dim": 24, "sliding_window": None}
MROPE = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [6, 3, 3]}
QWEN3 = {"model_type": "qwen3_vl_text", **LLAMA_KEYS, "head_dim": 24, "rope_scaling": MROPE}
QWEN_TOWER = {"model_type": "qwen3_vl", "depth": 1, "hidden_size": 16, "intermediate_size": 24}
QWEN_TOWER |= {"num_heads": 2, "patch_size": 2, "out_hidden_size": 96}
QWEN_TOWER |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}
GEMMA4_EAR = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
GEMMA4_EAR |= {"subsampling_conv_channels": [8, 4], "output_proj_dims": 16}

CONFIGS = {
    "gemma3-wrapped": {
        "model_type": "gemma3",
        "architectures": ["Gemma3ForConditionalGeneration"],
        "text_config": GEMMA3,
        "vision_config": TOWER | {"image_size": 8, "vision_use_head": False},
        "mm_tokens_per_image": 4,
    },
    "mistral3": {
        "model_type": "mistral3",
        "architectures": ["Mistral3ForConditionalGeneration"],
        "text_config": MISTRAL,
        "vision_config": TOWER | {"model_type": "pixtral", "image_size": 8},
    },
    "qwen3_vl": {
        "model_type": "qwen3_vl",
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "text_config": QWEN3,
        "vision_config": QWEN_TOWER,
    },
    "gemma4-wrapped": {
        "model_type": "gemma4",
        "architectures": ["Gemma4ForConditionalGeneration"],
        "text_config": dense.CONFIGS["gemma4-edge"],
        "vision_config": GEMMA4_TOWER,
        "audio_config": GEMMA4_EAR,
    },
}


def as_llava(tensors, _):
    """The names that Gemma 3 and Mistral 3 are published with."""
    for name in list(tensors):
        old = name.removeprefix("model.").replace("language_model.", "language_model.model.")
        tensors[old.replace("lm_head", "language_model.lm_head")] = tensors.pop(name)


def as_mistral_small(tensors, rng):
    """It has a head of its own, though its config leaves `transformers` to assume a tied one."""
    tensors["lm_head.weight"] = rng.normal(0, 0.12, (419, 96))
    as_llava(tensors, rng)


def as_gemma4(tensors, rng):
    """Layers that read another's cache still carry weights for their own."""
    dense.as_gemma4(tensors, rng)
    for name in list(tensors):
        for layer in range(2):
            if name.startswith(f"model.language_model.layers.{layer}.self_attn.k_"):
                tensors[name.replace(f".{layer}.", f".{layer + 2}.")] = -tensors[name]


EDITS = {"gemma3-wrapped": as_llava, "mistral3": as_mistral_small, "gemma4-wrapped": as_gemma4}
SHAPES = {}
LOGITS = {}
