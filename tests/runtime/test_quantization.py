"""Quantised weights and the FP8 cache, end to end. tests/bench/perplexity.py measures quality."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests.runtime.test_memory import PEAK
from tests.runtime.test_same_bits import alone, choices, requests
from tests.support.checkpoints import write_llama
from tests.support.cuda import emulated, needs_emulator
from tests.support.oracle import logprob_error
from tests.support.program import batch, batch_line, command, lockstep

FORMATS = {
    "int8": ("--quantization", "int8"),
    "int4": ("--quantization", "int4"),
    "fp8": ("--kv-cache-dtype", "fp8"),
    "int4 and fp8": ("--quantization", "int4", "--kv-cache-dtype", "fp8"),
}
SIZE_LIMITS = {"int8": 0.55, "int4": 0.33}
VOCABULARY = 600  # Of so many tokens, int4 holds the first 64 as int8.
SCORED = {
    "prompt": list(range(45, 80)),
    "max_tokens": 4,
    "temperature": 0,
    "echo": True,
    "logprobs": 0,
    "ignore_eos": True,
    "return_token_ids": True,
}


@pytest.fixture(scope="module")
def wide_heads(tmp_path_factory):
    """Each head is a group of 32 and one of 8."""
    return write_llama(
        tmp_path_factory.mktemp("wide"), head_dim=40, mlp_bias=True, vocab_size=VOCABULARY
    )


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
@pytest.mark.parametrize("formats", FORMATS)
def test_same_bits(wide_heads, formats, ranks):
    flags = ("--threads", 3) if ranks == 1 else ("--max-num-batched-tokens", 20 * ranks)
    processes = 0 if ranks == 1 else ranks
    got = choices(wide_heads, requests(), *FORMATS[formats], *flags, processes=processes)
    assert got == alone(wide_heads, FORMATS[formats])
    assert got != alone(wide_heads, ())


def put_on_a_grid(tensors, quantization):
    """Makes every matrix one that the format holds exactly: each group has both extreme codes."""
    low, high = {"int8": (-127, 127), "int4": (-8, 7)}[quantization]
    for name, weights in tensors.items():
        if weights.ndim == 2:
            step = 2 ** np.round(np.log2(weights.std() / high))
            codes = np.clip(np.round(weights / step), low, high)
            codes[:, 0::8] = np.where(codes[:, 0::8] > 0, high, low)
            codes[:, 1::8] = high + low - codes[:, 0::8]
            tensors[name] = codes * step


@pytest.fixture(scope="module", params=["int8", "int4"])
def lossless(request, tmp_path_factory):
    """A model that loses nothing to its quantisation, so that `transformers` is its oracle."""
    folder = write_llama(
        tmp_path_factory.mktemp(request.param),
        head_dim=40,
        vocab_size=VOCABULARY,
        dtype="float16",
        edit=lambda tensors: put_on_a_grid(tensors, request.param),
    )
    return folder, ("--quantization", request.param)


def test_the_cpu_agrees_with_transformers(lossless):
    model, flags = lossless
    [reply] = batch(model, [SCORED], *flags, "--device", "cpu", "-tp", 2)
    # What is left is the rounding of activations, by up to 1 part in 254 before each of 9 products.
    assert logprob_error(model, reply["choices"][0]) < 0.25


@needs_emulator
@pytest.mark.parametrize("ranks", [1, 3])
def test_cuda_agrees_with_transformers(lossless, ranks):
    model, flags = lossless
    small = ("--max-model-len", 64, "--max-num-batched-tokens", 32, "--max-num-seqs", 2)
    [reply] = batch(
        model, [SCORED], *flags, *small, "--device", "cuda", "-tp", ranks, env=emulated()
    )
    assert logprob_error(model, reply["choices"][0]) < 0.05


def planned_bytes(model, *flags):
    plan = json.loads(lockstep("plan", model, "--json", "--device", "cpu", *flags).stdout)
    return sum(rank["weight_bytes"] for rank in plan["ranks"])


@pytest.mark.parametrize("ranks", [1, 5])
@pytest.mark.parametrize("quantization", SIZE_LIMITS)
def test_planned_size(real_model, quantization, ranks):
    quantized = planned_bytes(real_model, "-tp", ranks, *FORMATS[quantization])
    share = quantized / planned_bytes(real_model, "-tp", ranks)
    assert int(quantization[3:]) / 16 < share <= SIZE_LIMITS[quantization]


def test_int4_spends_nearly_five_bits_a_weight(real_model):
    share = planned_bytes(real_model, *FORMATS["int4"]) / planned_bytes(real_model)
    assert 4.9 < 16 * share <= 5


def test_no_unquantised_copy_is_ever_resident(tmp_path, real_model):
    (tmp_path / "in").write_text(batch_line(0, {"prompt": [1, 2, 3], "max_tokens": 2}))

    def peak(*flags):
        files = ("-i", tmp_path / "in", "-o", tmp_path / f"out{''.join(flags)}")
        program = command("batch", real_model, *files, "--device", "cpu", "--threads", 2, *flags)
        return 1024 * int(subprocess.check_output([sys.executable, "-c", PEAK, *program]))

    weights = (real_model / "model.safetensors").stat().st_size
    all_else = peak("--dtype", "float16") - weights  # bfloat16 would be kept in 12 bits.
    for quantization, limit in SIZE_LIMITS.items():
        assert peak(*FORMATS[quantization]) - all_else <= limit * weights, quantization
