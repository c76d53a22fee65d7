"""Nothing that is chosen by default holds less than the model's own number type."""

import json

import numpy as np
import pytest

from tests.support import oracle
from tests.support.checkpoints import write_llama
from tests.support.cuda import emulated, needs_emulator
from tests.support.program import batch, lockstep

PROMPT = np.random.default_rng(0).integers(3, 400, 150).tolist()
BODY = {"prompt": PROMPT, "max_tokens": 12, "temperature": 0, "echo": True, "logprobs": 1}
BODY |= {"return_token_ids": True, "ignore_eos": True}
SMALL_GPU = (
    "--device",
    "cuda",
    "--max-num-batched-tokens",
    32,
    "--max-num-seqs",
    1,
    "--num-blocks",
    4,
)


def scaling(larger, smaller, factor):
    """An edit that changes no logit."""

    def edit(tensors):
        for name, values in tensors.items():
            values *= factor if larger in name else 1 / factor if smaller in name else 1

    return edit


def choice(model, *flags):
    return batch(model, [BODY], "--device", "cpu", *flags)[0]["choices"][0]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("matrices", [("v_proj", "o_proj"), ("k_proj", "q_proj")], ids="-".join)
def test_keys_and_values_beyond_the_range_of_float16(tmp_path, dtype, matrices):
    plain = choice(write_llama(tmp_path / "plain", dtype=dtype))
    expected = oracle.logprobs(tmp_path / "plain", PROMPT + plain["token_ids"])
    assert plain["token_ids"] == expected[len(PROMPT) - 1 : -1].argmax(-1).tolist()
    for factor in (2.0**17, 2.0**-24):
        model = write_llama(tmp_path / str(factor), dtype=dtype, edit=scaling(*matrices, factor))
        assert choice(model, "-tp", 2) == plain  # A power of two changes no rounding.


@needs_emulator
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_values_beyond_the_range_of_float16_on_a_gpu(tmp_path, dtype):
    model = write_llama(tmp_path, dtype=dtype, edit=scaling("v_proj", "o_proj", 2.0**17))
    body = BODY | {"prompt": PROMPT[:20], "max_tokens": 2}
    [reply] = batch(model, [body], *SMALL_GPU, env=emulated())
    assert oracle.logprob_error(model, reply["choices"][0]) < 0.25  # bfloat16 keeps 8 bits.


def test_a_float32_model_stays_float32(tmp_path):
    model = write_llama(tmp_path, dtype="float32")
    assert oracle.logprob_error(model, choice(model)) < 1e-3


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_16_bit_model_loses_less_than_transformers_does_in_its_type(tmp_path, dtype):
    import torch
    from transformers import AutoModelForCausalLM

    model = write_llama(tmp_path, dtype=dtype)
    places = np.arange(len(PROMPT) - 1), PROMPT[1:]
    expected = oracle.logprobs(model, PROMPT)[places]
    ours = np.array(choice(model)["logprobs"]["token_logprobs"][1 : len(PROMPT)])
    peer = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))
    with torch.no_grad():
        theirs = peer(torch.tensor([PROMPT])).logits[0].double().log_softmax(-1).numpy()[places]
    assert np.abs(ours - expected).mean() < np.abs(theirs - expected).mean()


@pytest.mark.parametrize(
    ("stored", "flags", "cache", "size"),
    [
        ("bfloat16", "", "bfloat16", 2),
        ("float16", "", "float16", 2),
        ("float32", "", "float32", 4),
        ("bfloat16", "--quantization int8", "bfloat16", 2),
        ("bfloat16", "--dtype float32", "float32", 4),
        ("bfloat16", "--dtype float16", "bfloat16", 2),
        ("float32", "--dtype bfloat16", "bfloat16", 2),
        ("bfloat16", "--kv-cache-dtype float16", "float16", 2),
    ],
)
def test_plan_names_the_cache_that_is_used(tmp_path, stored, flags, cache, size):
    words = [write_llama(tmp_path, dtype=stored), "--device", "cpu", *flags.split()]
    plan = json.loads(lockstep("plan", *words, "--json").stdout)
    assert plan["kv_cache_dtype"] == cache
    # Layers, K and V, heads, head size.
    assert plan["ranks"][0]["cache_bytes_per_token"] == 2 * 2 * 2 * 16 * size
    assert f"a {cache} cache" in lockstep("generate", *words, "-p", "a", "--max-tokens", 1).stderr


def test_a_family_that_outgrows_float16_is_not_cached_in_it(tmp_path):
    model = write_llama(tmp_path, dtype="float16", model_type="gemma2", architectures=...)
    plan = json.loads(lockstep("plan", model, "--device", "cpu", "--json").stdout)
    assert (plan["dtype"], plan["kv_cache_dtype"]) == ("float16", "bfloat16")


def test_weights_that_float16_cannot_hold_are_refused(tmp_path):
    model = write_llama(tmp_path, edit=scaling("v_proj", "o_proj", 2.0**20))
    refused = lockstep("generate", model, "-p", "a", "--dtype", "float16", status=2)
    assert "v_proj.weight has values too large for float16" in refused.stderr
