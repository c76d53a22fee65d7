"""Layers with a window hold only their window, also where other layers are full."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import oracle
from tests.support.cuda import emulated, needs_emulator
from tests.support.families import write_family
from tests.support.program import batch, lockstep
from tests.support.server import Server

GIB = 1 << 30
GEMMA_3_27B = {
    "model_type": "gemma3_text",
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 62,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "query_pre_attn_scalar": 168,
    "sliding_window": 1024,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "torch_dtype": "bfloat16",
}
PROMPT = np.random.default_rng(0).integers(3, 400, 400).tolist()
ALONE = ("--threads", 1, "--max-num-seqs", 1, "--no-enable-prefix-caching")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Two full layers, and five with a window of 20, so that a group has an empty place."""
    types = ["full_attention" if layer in (2, 5) else "sliding_attention" for layer in range(7)]
    folder = tmp_path_factory.mktemp("mixed")
    return write_family(folder, "gemma3", num_hidden_layers=7, layer_types=types)


def request(prompt, **fields):
    body = {"prompt": prompt, "max_tokens": 30, "seed": 1, "ignore_eos": True, "logprobs": 0}
    return body | {"return_token_ids": True} | fields


@pytest.mark.parametrize("ranks", [1, 4])
def test_gemma_3_27b_at_128k_tokens(tmp_path, ranks):
    (tmp_path / "config.json").write_text(json.dumps(GEMMA_3_27B))
    words = ("plan", tmp_path, "-tp", ranks, "--kv-cache-memory-bytes", 48 * GIB // ranks)
    plan = json.loads(lockstep(*words, "--json").stdout)
    least = (10 * 131072 + 52 * 1024) * 2 * 16 * 128 * 2
    assert plan["max_model_len"] == 131072
    assert least <= sum(rank["cache_bytes_per_context"] for rank in plan["ranks"]) <= 10.5 * GIB
    assert "4.6 full contexts of 131072" in lockstep(*words).stdout


def test_the_pool_that_plan_asks_for_is_enough_and_none_smaller(model):
    flags = ("--dtype", "float32", "--max-model-len", 416)
    (rank,) = json.loads(lockstep("plan", model, "--json", *flags).stdout)["ranks"]
    needed, block = rank["cache_bytes_per_context"], 16 * rank["cache_bytes_per_token"]
    assert needed < 0.4 * 416 * rank["cache_bytes_per_token"]
    enough = -(-needed // block)
    body = request(PROMPT, max_tokens=16)
    (reply,) = batch(model, [body], *flags, "--num-blocks", enough)
    assert oracle.logprob_error(model, reply["choices"][0]) < 1e-3
    (refusal,) = batch(model, [body], *flags, "--num-blocks", enough - 1)
    assert refusal["error"]["code"] == "context_length_exceeded"


def test_a_conversation_hits_its_whole_history_in_a_pool_too_small_for_every_layer(model):
    turns = [request(PROMPT[:300], max_tokens=1), request(PROMPT[:340])]
    replies = batch(model, turns, "--max-num-seqs", 1, "--num-blocks", 12, "-tp", 2)
    assert replies[1]["usage"]["prompt_tokens_details"]["cached_tokens"] == 288
    assert replies[1]["choices"] == batch(model, turns[1:], *ALONE)[0]["choices"]


def test_the_same_bits_with_choices_and_preemption(model):
    bodies = [request(PROMPT[:size], n=3, max_tokens=90) for size in (5, 40, 41, 70, 70)]
    expected = [reply["choices"] for reply in batch(model, bodies, *ALONE)]
    with Server(model, "--num-blocks", 9) as server, ThreadPoolExecutor(5) as pool:
        assert list(pool.map(lambda body: server.complete(**body)["choices"], bodies)) == expected
        assert server.metric("num_preemptions_total") > 0
        assert server.metric("kv_cache_usage_perc") == 0


@needs_emulator
def test_under_the_cuda_emulator(model):
    bodies = [request(PROMPT[:length], max_tokens=4, n=2) for length in (79, 100)]
    flags = ("--device", "cuda", "--dtype", "bfloat16", "--num-blocks", 6)
    flags += ("--max-num-batched-tokens", 48, "--max-num-seqs", 2)
    for reply in batch(model, bodies, *flags, env=emulated()):
        for choice in reply["choices"]:
            assert oracle.logprob_error(model, choice) < 0.25  # bfloat16 keeps 8 bits.
