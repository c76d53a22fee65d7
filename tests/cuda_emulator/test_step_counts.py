"""Pins what a step asks of a GPU, so that a stray launch, copy or wait shows without one."""

import pytest

from tests.bench.cuda_counts import LAYERS, trace_request
from tests.support.cuda import needs_emulator

pytestmark = needs_emulator

# Two norms, four products, attention with its rotation, and the activation.
LAYER = 8
# The embedding, the rotary angles and the last norm.
AROUND_LAYERS = 3
# Picking the rows, the logits, two for sampling, and keeping the tokens for the next step.
HEAD = 5
# A kernel reads the clock before it, and another after.
TIMED_COLLECTIVE = 3


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [(1, []), (2, []), (1, ["--quantization", "int4"]), (1, ["--deterministic"])],
    ids=["1 rank", "2 ranks", "int4", "deterministic"],
)
def test_a_decode_step(ranks, flags):
    run = trace_request(ranks, flags, prompt=8)
    step = run.decode
    launches = LAYERS * LAYER + AROUND_LAYERS + HEAD
    if ranks > 1:
        # Ranks add up the embedding, which is timed, and each half of a layer.
        launches += TIMED_COLLECTIVE + 2 * LAYERS
        # Rank 0 joins each other rank's logits to its own, and the tokens go back to all.
        launches += 2 * TIMED_COLLECTIVE + ranks - 1
    if "--deterministic" in flags:
        launches += 1  # The embedding is widened.
    if "int4" in flags:
        launches += 2  # Part of the vocabulary is int8, in the embedding and in the head.
    expected = {
        "launches": launches,
        "launches outside a graph": 0,
        "host waits": 1,
        "allocations": 0,
        "uploads": 2,
        "downloads": 1,
    }
    counts = step.counts()
    assert {name: counts[name] for name in expected} == expected
    assert counts["bytes in uploads"] + counts["bytes in downloads"] < 512
    assert step.calls.count("cudaGraphLaunch") == 2
    assert run.first_decode.calls.count("cudaGraphLaunch") == 2, "it was not captured at start-up"
    assert len(step.kernels("decode_kernel") + step.kernels("spans_kernel")) == LAYERS
    (summaries,) = step.kernels("summarise_runs_kernel")
    assert summaries["blocks"] > 1
    assert counts["launches in a layer, less collectives"] == LAYER
    for name in ("decode", "spans", "quantized_matmul", "exact_product"):
        for kernel in step.kernels(f"{name}_kernel"):
            assert kernel["bytes"] < 1.1 * kernel["least"], kernel
