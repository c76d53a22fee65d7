"""A decode step's speed is that of its reading, so its products must read their weights packed."""

import json
import os
import subprocess

from tests.bench.cuda_counts import kernel_names
from tests.support.cuda import emulated, needs_emulator
from tests.support.program import BUILD

pytestmark = needs_emulator

# Those of the test's matrices, in its order: a code, and its share of a scale and a zero.
BITS = [8 + 32 / 128, 8, 8 + 24 / 64, 4 + 16 / 32, 4 + 24 / 128, 4.25, 4.5, 8.5, 4.5]
# The last matrix is no expert's. It is held in rows, for cuBLASLt.
FP8_ROWS_BITS = 8 + 32 / 128


def least_bytes(outputs, inputs, bits):
    """The weights, with room for NVFP4's scale for each row, and a row in and out."""
    return outputs * (inputs * bits / 8 + 4) + 2 * (inputs + outputs)


def test_one_row_of_every_form_moves_little_more_than_its_weights(tmp_path):
    trace = tmp_path / "trace.jsonl"
    command = [BUILD / "tests" / "kernels_test", "--gtest_filter=GpuProducts.OneRow/emulated"]
    env = {**os.environ, **emulated(multiprocessors=132, trace=trace)}
    subprocess.run(command, env=env, check=True, capture_output=True)
    lines = map(json.loads, trace.read_text().splitlines())
    kernels = [line for line in lines if line.get("kind") == "kernel"]

    def named(word):
        return [kernel for kernel in kernels if word in kernel_names()[kernel["entry"]]]

    dense, experts = named("quantized_matmul_kernel"), named("expert_product_kernel")
    for kernel in dense + experts:
        assert kernel["bytes"] < 1.1 * kernel["least"], kernel
    # The trace's least counts partial sums too, and this one does not.
    for kernel, bits in zip(dense, [*BITS, FP8_ROWS_BITS], strict=True):
        assert kernel["bytes"] < 1.1 * least_bytes(256, 1024, bits), kernel
    for first, down, bits in zip(experts[::2], experts[1::2], BITS, strict=True):
        assert first["bytes"] < 1.1 * least_bytes(512, 512, bits), first
        assert down["bytes"] < 1.1 * least_bytes(512, 256, bits), down
