"""What mixtures of experts have beyond the tests of every family."""

import json
import math
import re

import numpy as np
import pytest

from tests.support import oracle
from tests.support.cuda import emulated, needs_emulator
from tests.support.families import write_family
from tests.support.family_configs.experts import CONFIGS
from tests.support.program import ROOT, batch, lockstep
from tests.support.server import Server

PROMPT = np.random.default_rng(0).integers(3, 400, 30).tolist()
BODY = {"prompt": PROMPT, "max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 0}
BODY |= {"return_token_ids": True, "echo": True}

QWEN3_30B = {"num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True}
# The makers' sizes, where they are not the family's defaults, and the parameters that they state.
PUBLISHED = {
    "Mixtral-8x7B": ({"model_type": "mixtral", "max_position_embeddings": 32768}, 46.7e9),
    "Qwen1.5-MoE-A2.7B": ({"model_type": "qwen2_moe"}, 14.3e9),
    "Qwen3-30B-A3B": (
        {
            "model_type": "qwen3_moe",
            **QWEN3_30B,
            "max_position_embeddings": 40960,
            "rope_theta": 1e6,
        },
        30.5e9,
    ),
    "Qwen3-VL-30B-A3B": (
        {
            "model_type": "qwen3_vl_moe",
            "tie_word_embeddings": False,
            "text_config": QWEN3_30B
            | {"num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128}
            | {"num_experts_per_tok": 8, "moe_intermediate_size": 768}
            | {"intermediate_size": 6144, "max_position_embeddings": 262144, "rope_theta": 5e6},
        },
        30.5e9,
    ),
    "granite-3.1-1b-a400m": (
        json.loads((ROOT / "tests/bench/granite-1b-a400m/config.json").read_text()),
        1.33e9,
    ),
    "GLM-4.5-Air": (
        {"model_type": "glm4_moe", "head_dim": 128, "attention_bias": True, "rope_theta": 1e6},
        106e9,
    ),
    "MiniMax-M2": ({"model_type": "minimax_m2", "rotary_dim": 64}, 229e9),
    "gpt-oss-120b": ({"model_type": "gpt_oss"}, 117e9),
}


def planned(folder, *flags):
    words = ("plan", folder, "--json", "--device", "cpu", "--dtype", "bfloat16", *flags)
    return [rank["weight_bytes"] for rank in json.loads(lockstep(*words).stdout)["ranks"]]


@pytest.mark.parametrize("name", PUBLISHED)
def test_plan_has_the_size_of_a_published_model(tmp_path, name):
    import torch
    from transformers import AutoConfig

    config, stated = PUBLISHED[name]
    (tmp_path / "config.json").write_text(json.dumps(config))
    settings = AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        model = oracle.model_class(settings).from_config(settings)
    tensors = {key: each for key, each in model.named_parameters() if ".visual." not in key}
    assert sum(each.numel() for each in tensors.values()) == pytest.approx(stated, rel=0.01)
    tensors |= {key: each for key, each in model.named_buffers() if key.endswith("bias")}
    # Vectors and biases are held in float32.
    size = sum(
        each.numel() * (4 if each.ndim == 1 or key.endswith("bias") else 2)
        for key, each in tensors.items()
    )
    small = [each for key, each in tensors.items() if re.search(r"attn\.(._norm|sinks)", key)]
    assert planned(tmp_path) == [pytest.approx(size, abs=sum(4 * len(each) for each in small))]
    # Routers, and some KV heads, are on several ranks.
    assert max(planned(tmp_path, "-tp", 8)) < 1.02 * size / 8


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("mixtral", "num_experts_per_tok", 5),
        ("mixtral", "num_local_experts", 1025),
        ("mixtral", "per_layer_config", {"1": {"intermediate_size": 64}}),
        ("qwen3_moe", "dual_chunk_attention_config", {"chunk_size": 8}),
        ("granitemoe", "mlp_bias", True),
        ("glm4_moe", "n_group", 5),
        ("glm4_moe", "topk_group", 1),
        ("glm4_moe", "scoring_func", "softmax"),
        ("glm4_moe", "topk_method", "greedy"),
        ("glm4_moe", "mlp_layer_types", ["dense"]),
        ("minimax_m2", "qk_norm_type", "per_head"),
        ("minimax_m2", "use_routing_bias", False),
        ("minimax_m2", "shared_intermediate_size", 64),
        ("minimax_m2", "rotary_dim", 26),
        ("minimax_m2", "sliding_window", 64),
        ("minimax_m2", "attn_type_list", [0, 1]),
        ("gpt_oss", "swiglu_limit", -1),
    ],
)
def test_a_setting_is_refused_by_name(tmp_path, family, key, value):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[family] | {key: value}))
    assert key in lockstep("plan", tmp_path, status=2).stderr


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        # One of the two transposed tensors is square.
        ("qwen3_vl_moe", {"moe_intermediate_size": 48}),
        ("qwen3_vl_moe", {"moe_intermediate_size": 96}),
        ("glm4_moe", {"norm_topk_prob": False, "n_group": 1, "topk_group": 1}),
    ],
)
def test_other_settings(tmp_path, family, overrides):
    def as_transformers_holds_them(tensors):
        tensors |= {key: each.swapaxes(1, 2) for key, each in tensors.items() if each.ndim == 3}

    model = write_family(tmp_path / "published", family, **overrides)
    reference = write_family(tmp_path / "held", family, as_transformers_holds_them, **overrides)
    (reply,) = batch(model, [BODY], "--dtype", "float32", "-tp", 2)
    assert oracle.logprob_error(reference, reply["choices"][0]) < 1e-3


@pytest.mark.parametrize(
    ("family", "name", "place", "rank"),
    [
        # Of two ranks, the first has each expert's first 128 columns, or else the even experts.
        ("mixtral", "block_sparse_moe.experts.1.w3.weight", np.s_[:128], 0),
        ("mixtral", "block_sparse_moe.experts.1.w2.weight", np.s_[:, 128:], 1),
        ("qwen3_moe", "mlp.experts.33.down_proj.weight", np.s_[:], 1),
        ("granitemoe", "block_sparse_moe.input_linear.weight", np.s_[:, 200:328], 0),
        ("gpt_oss", "mlp.experts.gate_up_proj", np.s_[:, :, 256:], 1),
    ],
)
def test_a_rank_reads_only_its_slice(tmp_path, family, name, place, rank):
    def spoil(tensors):
        tensors[f"model.layers.1.{name}"][place] = 1e6

    # Only a rank that reads such a value finds that float16 cannot hold it.
    model = write_family(tmp_path, family, spoil)
    words = ("generate", model, "-p", "a", "-tp", 2, "--dtype", "float16")
    error = lockstep(*words, status=None).stderr
    assert "too large for float16" in error
    assert f"rank {rank}" in error


def routed(model, tokens):
    """The experts that `transformers` chooses, as [layers, tokens, choices]."""
    import torch

    reference = oracle.load(str(model))
    with torch.no_grad():
        logits = reference(torch.tensor([tokens]), output_router_logits=True).router_logits
    return torch.stack(logits).topk(reference.config.num_experts_per_tok).indices.numpy()


def test_the_metrics_count_each_experts_tokens(tmp_path):
    model = write_family(tmp_path, "qwen3_moe", decoder_sparse_step=1)
    with Server(model, "--dtype", "float32") as server:
        (choice,) = server.complete(**BODY)["choices"]
        chosen = routed(model, PROMPT + choice["token_ids"][:-1])
        counts = [server.metric("expert_tokens_total", expert=expert) for expert in range(34)]
        assert counts == np.bincount(chosen.ravel(), minlength=34).tolist()
        for rank in range(2):
            assert server.metric("rank_expert_tokens_total", rank=rank) == sum(counts[rank::2])
        odd = [step.mean(axis=(1, 2)) for step in np.split(chosen % 2, range(30, 35), axis=1)]
        imbalance = [np.maximum(share, 1 - share).mean() * 2 for share in odd]
        assert server.metric("expert_rank_imbalance_count") == 6
        assert server.metric("expert_rank_imbalance_sum") == pytest.approx(sum(imbalance))


@needs_emulator
def test_padding_and_start_up_trials_are_not_counted(tmp_path):
    model = write_family(tmp_path, "mixtral")
    flags = ("--device", "cuda", "--num-blocks", 16, "--max-num-batched-tokens", 32)
    with Server(model, *flags, "--max-num-seqs", 4, env=emulated()) as server:
        # Three sequences replay the graph of four.
        server.complete(prompt=[[5], [6], [7]], max_tokens=4, ignore_eos=True)
        all_tokens = 3 * 4 * 2 * 2  # In two layers, with two choices each.
        assert server.metric("expert_tokens_total") == all_tokens
        share = server.metric("rank_expert_tokens_total", rank=0) / all_tokens
        assert math.isclose(share, 128 / 200)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_emulator)])
def test_a_nan_harms_only_its_own_request(tmp_path, device):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][401] = np.nan

    model = write_family(tmp_path, "glm4_moe", spoil)
    flags = ("--device", device, "--num-blocks", 16, "--max-num-batched-tokens", 48)
    flags += ("--max-num-seqs", 2)
    body = BODY | {"echo": False, "max_tokens": 3}
    (alone,) = batch(model, [body], *flags, env=emulated())
    bodies = [body | {"prompt": [5, 401, 6]}, body]
    spoilt, beside = batch(model, bodies, *flags, env=emulated(), status=1)
    assert "error" in spoilt
    assert beside["choices"][0]["token_ids"] == alone["choices"][0]["token_ids"]
