"""The dense families and Gemma 4: their published sizes, and what they refuse."""

import json

import pytest

from tests.support.families import COMMON, CONFIGS
from tests.support.program import lockstep

KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
KEYS += ("num_key_value_heads", "vocab_size")


def config_of(model_type, *sizes, **more):
    return {"model_type": model_type, **dict(zip(KEYS, sizes, strict=True)), **more}


GEMMA4_LARGE = {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "sliding_window": 1024}
GEMMA4_LARGE |= {"max_position_embeddings": 262144, "final_logit_softcapping": 30.0}
# Each with the elements that one token caches in all layers.
PUBLISHED = {
    "Granite 3.3 8B": (
        config_of("granite", 4096, 12800, 40, 32, 8, 49159, tie_word_embeddings=True),
        40 * 2 * 8 * 128,
    ),
    "SmolLM3 3B": (
        {"model_type": "smollm3", "max_position_embeddings": 65536, "rope_theta": 5e6},
        36 * 2 * 4 * 128,
    ),
    "OLMo 3 32B": (
        config_of(
            "olmo3", 5120, 27648, 64, 40, 8, 100278, max_position_embeddings=65536, rope_theta=5e5
        ),
        64 * 2 * 8 * 128,
    ),
    "Ministral 3 8B": ({"model_type": "ministral3"}, 34 * 2 * 8 * 128),
    "Gemma 4 31B": (
        config_of("gemma4_text", 5376, 21504, 60, 32, 16, 262144, num_global_key_value_heads=4)
        | GEMMA4_LARGE,
        2 * (50 * 16 * 256 + 10 * 4 * 512),
    ),
    "Gemma 4 26B A4B": (
        config_of("gemma4_text", 2816, 2112, 30, 16, 8, 262144, num_global_key_value_heads=2)
        | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
        | {"moe_intermediate_size": 704, **GEMMA4_LARGE},
        2 * (25 * 8 * 256 + 5 * 2 * 512),
    ),
    "Gemma 4 E4B": (
        config_of("gemma4_text", 2560, 10240, 42, 8, 2, 262144, num_kv_shared_layers=18),
        2 * (20 * 2 * 256 + 4 * 2 * 512),
    ),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_plan_has_the_published_sizes(tmp_path, name):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config, cached = PUBLISHED[name]
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    (rank,) = json.loads(lockstep("plan", tmp_path, "--json").stdout)["ranks"]
    assert rank["weight_bytes"] == pytest.approx(2 * model.num_parameters(), rel=1e-3)
    assert 2 * cached <= rank["cache_bytes_per_token"] <= 2 * cached * 1.2  # With empty places.


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("granite", "logits_scaling", 0),
        ("smollm3", "no_rope_layers", [1]),
        ("olmo3", "layer_types", ["linear_attention", "full_attention"]),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "num_global_key_value_heads", 4),
        ("gemma4", "num_kv_shared_layers", 1),
        ("gemma4-edge", "num_kv_shared_layers", 9),
        ("gemma4-edge", "vocab_size_per_layer_input", 100),
        ("gemma4-moe", "top_k_experts", 7),
    ],
)
def test_a_setting_that_cannot_run_is_refused_by_name(tmp_path, family, key, value):
    (tmp_path / "config.json").write_text(json.dumps(COMMON | CONFIGS[family] | {key: value}))
    assert f"config.json: {key} is" in lockstep("plan", tmp_path, status=2).stderr
