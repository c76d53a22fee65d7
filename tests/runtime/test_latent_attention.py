"""What is particular to latent attention and the sparse indexer. See also test_families.py."""

import json
import math

import pytest

from tests.runtime.test_families import PROMPT, choices, error, request
from tests.support import oracle
from tests.support.cuda import emulated, needs_emulator
from tests.support.families import CONFIGS, write_family
from tests.support.program import lockstep

V3_YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
V3_YARN |= {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0}
V3 = {"max_position_embeddings": 163840, "rope_scaling": V3_YARN, "moe_layer_freq": 1}
V3 |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "num_nextn_predict_layers": 1}
# What differs from the defaults in `transformers`, and the model's billions of parameters.
PUBLISHED = {
    "DeepSeek-V2-Lite": (
        {"model_type": "deepseek_v2", "hidden_size": 2048, "intermediate_size": 10944}
        | {"num_hidden_layers": 27, "num_attention_heads": 16, "q_lora_rank": None}
        | {"moe_intermediate_size": 1408, "num_experts_per_tok": 6, "first_k_dense_replace": 1}
        | {"max_position_embeddings": 163840}
        | {"rope_scaling": V3_YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
        15.7,
    ),
    "DeepSeek-V3": ({"model_type": "deepseek_v3", **V3}, 671),
    "DeepSeek-V3.2": ({"model_type": "deepseek_v32", **V3}, 671),
    "Kimi-K2": (
        {"model_type": "kimi_k2", **V3, "vocab_size": 163840, "first_k_dense_replace": 1}
        | {"num_attention_heads": 64, "num_key_value_heads": 64, "n_routed_experts": 384}
        | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827, "rope_theta": 5e4}
        | {"max_position_embeddings": 131072, "num_nextn_predict_layers": 0}
        | {"rope_scaling": V3_YARN | {"factor": 32, "beta_fast": 1}},
        1026,
    ),
    "GLM-4.7-Flash": ({"model_type": "glm4_moe_lite", "rope_theta": 1e6}, 30),
    "GLM-5": ({"model_type": "glm_moe_dsa", "rope_theta": 1e6}, 744),
}


def write_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def planned_ranks(folder, ranks):
    flags = ("--dtype", "bfloat16", "--device", "cpu", "--num-blocks", 20000, "-tp", ranks)
    return json.loads(lockstep("plan", folder, "--json", *flags).stdout)["ranks"]


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_plan_of_a_published_model(tmp_path, name):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config, billions = PUBLISHED[name]
    kind = config["model_type"].replace("kimi_k2", "deepseek_v3")
    settings = AutoConfig.from_pretrained(write_config(tmp_path, config | {"model_type": kind}))
    with torch.device("meta"):
        sizes = {
            n: p.numel() for n, p in AutoModelForCausalLM.from_config(settings).named_parameters()
        }
    total = sum(sizes.values())
    assert total == pytest.approx(billions * 1e9, rel=0.01)

    (whole,) = planned_ranks(write_config(tmp_path, config), 1)
    assert whole["weight_bytes"] == pytest.approx(2 * total, rel=1e-3)
    copied = ("q_a_", "kv_a_", ".indexer.", "mlp.gate.", "norm")
    on_every_rank = sum(size for n, size in sizes.items() if any(part in n for part in copied))
    ranks = planned_ranks(tmp_path, 4)
    held = sum(rank["weight_bytes"] for rank in ranks)
    assert held == pytest.approx(2 * (total + 3 * on_every_rank), rel=1e-3)

    # Each rank caches the same 576 numbers a layer. Four of an indexer's keys take the room of one.
    layers = settings.num_hidden_layers
    slabs = layers + math.ceil(layers / 4) * hasattr(settings, "index_topk")
    assert {rank["cache_bytes_per_token"] for rank in [whole, *ranks]} == {slabs * 576 * 2}


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("deepseek_v3", {"rope_interleave": False, "attention_bias": True}),
        ("deepseek_v3", {"q_lora_rank": None, "attention_bias": True, "v_head_dim": 13}),
        ("deepseek_v32", {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}),
        ("glm_moe_dsa", {"index_topk_pattern": None, "index_topk_freq": 2}),
    ],
)
def test_other_settings(tmp_path, family, overrides):
    model = write_family(tmp_path, family, **overrides)
    assert error(model, request(family), "--dtype", "float32", "-tp", 2) < 1e-3


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
def test_the_indexers_limit_bites(tmp_path, family):
    sparse = write_family(tmp_path / "sparse", family)
    dense = write_family(tmp_path / "dense", family, index_topk=len(PROMPT))
    change = abs(oracle.logprobs(sparse, PROMPT) - oracle.logprobs(dense, PROMPT)).max(axis=1)
    limit = CONFIGS[family]["index_topk"]
    assert change[:limit].max() < 1e-4
    assert change[limit:].max() > 0.1


@needs_emulator
def test_the_indexers_choice_under_the_cuda_emulator(tmp_path):
    """In float16 and with a low limit, a wrong choice stands far above the rounding."""
    model = write_family(
        tmp_path, "glm_moe_dsa", index_topk=4, num_hidden_layers=2, index_topk_pattern="FS"
    )
    flags = ("--device", "cuda", "--dtype", "float16", "--num-blocks", 4, "--max-num-seqs", 2)
    flags += ("--max-num-batched-tokens", 8)
    body = request("glm_moe_dsa", PROMPT[:14], max_tokens=4)
    assert error(model, body, *flags, env=emulated()) < 0.02


def test_kimi_k2_is_deepseek_v3(tmp_path):
    model = write_family(tmp_path, "deepseek_v3")
    expected = choices(model, [request("deepseek_v3")])
    config = json.loads((model / "config.json").read_text())
    write_config(model, config | {"model_type": "kimi_k2"})
    assert choices(model, [request("kimi_k2")]) == expected


def test_a_rank_reads_only_its_own_heads(tmp_path):
    def spoil_the_last_head(tensors):
        tensors["model.layers.0.self_attn.kv_b_proj.weight"][-1, 0] = 1e6

    model = write_family(tmp_path, "deepseek_v3", edit=spoil_the_last_head)
    flags = ("--prompt", "Hello", "--dtype", "float16")
    stderr = lockstep("generate", model, *flags, processes=3, status=2).stderr
    assert "rank 2: " in stderr
    assert "kv_b_proj.weight has values too large for float16" in stderr


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("kv_lora_rank", 570),
        ("qk_rope_head_dim", 7),
        ("v_head_dim", 600),
        ("mlp_bias", True),
        ("q_lora_rank", None),
        ("index_n_heads", 65),
        ("index_head_dim", 48),
        ("index_head_dim", 4),
        ("index_topk_pattern", "SFFF"),
        ("index_topk_pattern", "FS"),
        ("indexer_types", ["full", "shared", "sparse", "full"]),
        ("layer_types", ["sliding_attention"] * 4),
        ("per_layer_config", {"1": {"intermediate_size": 64}}),
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name(tmp_path, key, value):
    model = write_config(tmp_path, CONFIGS["glm_moe_dsa"] | {key: value})
    assert f"{key} is " in lockstep("plan", model, status=2).stderr


def test_an_indexer_in_a_family_without_one_is_refused(tmp_path):
    model = write_config(tmp_path, CONFIGS["deepseek_v3"] | {"index_topk": 8})
    assert "index_topk" in lockstep("plan", model, status=2).stderr
