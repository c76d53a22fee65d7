"""Delta-net and Mamba layers: their state in the cache, their published sizes, and their limits."""

import json
from functools import cache

import numpy as np
import pytest

from tests.support import oracle
from tests.support.cuda import emulated, needs_emulator
from tests.support.families import CONFIGS, write_family
from tests.support.program import batch, lockstep

MIB = 1 << 20
FAMILIES = ["qwen3_5", "nemotron_h"]
PROMPT = np.random.default_rng(0).integers(3, 400, 200).tolist()
ALONE = ("--threads", 1, "--max-num-seqs", 1, "--no-enable-prefix-caching")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda family: write_family(tmp_path_factory.mktemp(family), family))


def request(prompt, **fields):
    body = {"prompt": prompt, "max_tokens": 8, "seed": 1, "ignore_eos": True, "logprobs": 0}
    return body | {"return_token_ids": True} | fields


def choices(replies):
    return [reply["choices"] for reply in replies]


def hits(replies):
    return [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]


@pytest.mark.parametrize("family", FAMILIES)
def test_hits_start_from_snapshots_with_the_same_bits(checkpoint, family):
    model = checkpoint(family)
    first = request(PROMPT[:100], max_tokens=40)
    answer = batch(model, [first], *ALONE)[0]["choices"][0]["token_ids"]
    bodies = [first, request(PROMPT[:100], n=3), request(PROMPT[:100] + answer + [5])]
    bodies += [request(PROMPT[:70] + [token] * 20) for token in (5, 6)]
    replies = batch(model, bodies, "--max-num-seqs", 1, "-tp", 3)
    assert hits(replies) == [0, 96, 128, 0, 64]
    assert choices(replies) == choices(batch(model, bodies, *ALONE))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_pool_with_room_for_few_states_gives_the_same_bits(checkpoint, family):
    model = checkpoint(family)
    (rank,) = json.loads(lockstep("plan", model, "--json").stdout)["ranks"]
    state = rank["state_bytes"] // (16 * rank["cache_bytes_per_token"])
    bodies = [request(PROMPT[: 20 + 9 * i], max_tokens=90, n=1 + i % 3) for i in range(6)]
    flags = ("--num-blocks", 2 * state + 12, "--max-num-batched-tokens", 24)
    assert choices(batch(model, bodies, *flags)) == choices(batch(model, bodies, *ALONE))


@needs_emulator
def test_hits_choices_and_padded_graphs_under_the_cuda_emulator(checkpoint):
    model = checkpoint("nemotron_h")
    bodies = [request(PROMPT[:20], n=3, max_tokens=3), *[request(PROMPT[:25], max_tokens=3)] * 3]
    flags = ("--device", "cuda", "-tp", 3, "--dtype", "bfloat16", "--num-blocks", 200)
    flags += ("--max-num-batched-tokens", 16, "--max-num-seqs", 4)
    replies = batch(model, bodies, *flags, env=emulated())
    assert 16 in hits(replies)
    for reply in replies:
        for choice in reply["choices"]:
            assert oracle.logprob_error(model, choice) < 0.25  # bfloat16 keeps 8 bits.


def test_a_nan_spoils_no_other_request(tmp_path):
    def spoil(tensors):
        tensors["backbone.embeddings.weight"][410] = np.nan

    model = write_family(tmp_path, "nemotron_h", edit=spoil)
    ban = {"logit_bias": {"410": -100}}
    sound = [request(PROMPT[:length], **ban) for length in (40, 100, 70, 100)]
    spoilt = [request([*PROMPT[:at], 410, *PROMPT[:20]], n=2) for at in (30, 70, 97)]
    expected = choices(batch(model, sound, *ALONE))
    for seats in (1, 3):
        replies = batch(model, spoilt + sound, "--max-num-seqs", seats, status=1)
        assert all("error" in reply for reply in replies[:3])
        assert choices(replies[3:]) == expected


def test_the_pool_that_plan_asks_for_is_enough_and_none_smaller(checkpoint):
    model = checkpoint("qwen3_5")
    flags = ("--dtype", "float32", "--max-model-len", 208)
    (rank,) = json.loads(lockstep("plan", model, "--json", *flags).stdout)["ranks"]
    needed, bodies = rank["cache_bytes_per_context"], [request(PROMPT)] * 2
    replies = batch(model, bodies, *flags, "--kv-cache-memory-bytes", needed)
    assert all(oracle.logprob_error(model, reply["choices"][0]) < 1e-3 for reply in replies)
    replies = batch(model, bodies, *flags, "--kv-cache-memory-bytes", needed - 1)
    assert "needs 13 blocks" in replies[0]["error"]["message"]
    words = ("plan", model, *flags, "--kv-cache-memory-bytes", rank["state_bytes"])
    assert "a recurrent state with one block" in lockstep(*words, status=2).stderr


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3_5", {"linear_conv_kernel_dim": 2, "linear_num_key_heads": 6}),
        ("qwen3_5", {"layer_types": ["full_attention", *["linear_attention"] * 2]}),
        ("nemotron_h", {"use_bias": True, "mlp_bias": True, "use_conv_bias": False, "n_groups": 1}),
        ("nemotron_h-moe", {"moe_latent_size": None, "n_group": 3, "topk_group": 2}),
        ("nemotron_h", {"time_step_limit": [0.0, float("inf")], "mamba_d_conv": 3}),
    ],
)
def test_other_settings(tmp_path, family, overrides):
    model = write_family(tmp_path, family, **overrides)
    flags = ("--dtype", "float32", "-tp", 4, "--max-num-batched-tokens", 16)
    (reply,) = batch(model, [request(PROMPT[:50], echo=True)], *flags)
    assert oracle.logprob_error(model, reply["choices"][0]) < 1e-3


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("qwen3_5", "hidden_act", "gelu"),
        ("qwen3_5", "attn_output_gate", False),
        ("qwen3_5", "output_gate_type", "sigmoid"),
        ("qwen3_5", "linear_conv_kernel_dim", 5),
        ("qwen3_5", "linear_key_head_dim", 512),
        ("qwen3_5", "linear_num_key_heads", 4),
        ("qwen3_5", "layer_types", ["linear_attention"] * 3),
        ("qwen3_5", "layer_types", ["full_attention", "sliding_attention", "linear_attention"]),
        ("nemotron_h", "hybrid_override_pattern", "M*X"),
        ("nemotron_h", "hybrid_override_pattern", "M-M-"),
        ("nemotron_h", "mamba_hidden_act", "relu"),
        ("nemotron_h", "time_step_limit", [1.0]),
        ("nemotron_h", "sliding_window", 8),
        ("nemotron_h", "attention_bias", True),
        ("nemotron_h-moe", "mlp_bias", True),
    ],
)
def test_what_we_lack_is_refused_by_name(tmp_path, family, key, value):
    config = CONFIGS[family].get("text_config", CONFIGS[family]) | {key: value}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert f"{key} is " in lockstep("plan", tmp_path, status=2).stderr


LONG = {"max_position_embeddings": 262144, "rope_theta": 1e7}
QWEN3_NEXT = {"model_type": "qwen3_next", "intermediate_size": 5120, **LONG}
QWEN3_5_27B = {"model_type": "qwen3_5_text", "hidden_size": 5120, "intermediate_size": 17408}
QWEN3_5_27B |= {"num_hidden_layers": 64, "num_attention_heads": 24, "linear_num_value_heads": 48}
QWEN3_5_397B = {"model_type": "qwen3_5_moe_text", "hidden_size": 4096, "num_hidden_layers": 60}
QWEN3_5_397B |= {"num_attention_heads": 32, "linear_num_value_heads": 64, "num_experts": 512}
QWEN3_5_397B |= {"num_experts_per_tok": 10, "moe_intermediate_size": 1024}
QWEN3_5_397B |= {"shared_expert_intermediate_size": 1024}
NANO_9B = {"model_type": "nemotron_h", "hidden_size": 4480, "intermediate_size": 15680}
NANO_9B |= {"num_attention_heads": 40, "mamba_head_dim": 80, "time_step_limit": [0.0, float("inf")]}
NANO_9B |= {"hybrid_override_pattern": "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-"}
NANO_30B = {"model_type": "nemotron_h", "hidden_size": 2688, "num_key_value_heads": 2}
NANO_30B |= {"mamba_num_heads": 64, "n_routed_experts": 128, "num_experts_per_tok": 6}
NANO_30B |= {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712}
NANO_30B |= {"max_position_embeddings": 262144, "routed_scaling_factor": 2.5}
NANO_30B |= {"hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"}

# The config, and from it the bytes of a token's keys and values and of the heads' matrices.
PUBLISHED = {
    "Qwen3.5-27B": (QWEN3_5_27B | LONG, 16 * 4 * 256 * 4, 144 * MIB),
    "Nemotron-Nano-9B-v2": (NANO_9B, 4 * 8 * 128 * 4, 27 * 128 * 80 * 128 * 4),
    "Qwen3.5-397B-A17B": (QWEN3_5_397B | LONG, 15 * 2 * 256 * 4, 180 * MIB),
    "Qwen3-Next-80B-A3B": (QWEN3_NEXT, 12 * 2 * 256 * 4, 72 * MIB),
    "Nemotron-3-Nano-30B-A3B": (NANO_30B, 6 * 2 * 128 * 4, 46 * MIB),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_plan_of_a_published_model(tmp_path, name):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config, token_bytes, matrices = PUBLISHED[name]
    config = config | {"dtype": "bfloat16", "max_position_embeddings": 131072}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    weights = 2 * model.num_parameters()

    def plan(ranks):
        words = ("plan", tmp_path, "--json", "-tp", ranks, "--kv-cache-memory-bytes", 1 << 30)
        return json.loads(lockstep(*words).stdout)["ranks"]

    (rank,) = plan(1)
    assert rank["weight_bytes"] == pytest.approx(weights, rel=2e-3)
    assert rank["cache_bytes_per_token"] == token_bytes
    assert matrices < rank["state_bytes"] < 1.06 * matrices  # The convolutions' tails are the rest.
    assert rank["cache_bytes_per_context"] == 131072 * token_bytes + rank["state_bytes"]
    assert 0.99 * (1 << 30) < rank["cache_bytes"] <= 1 << 30
    for rank in plan(8):
        assert rank["weight_bytes"] < 1.1 * weights / 8
        assert rank["state_bytes"] < 1.1 * matrices / 8


def test_bench_counts_the_states_of_its_batch(checkpoint):
    model = checkpoint("qwen3_5")
    words = ("bench", model, "--batch-size", 4, "--input-len", 8, "--output-len", 4)
    assert "the batch needs" in lockstep(*words, "--num-blocks", 4, status=2).stderr
