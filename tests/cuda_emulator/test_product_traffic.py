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
WEIGHTS = 256 * 1024
EXPERT_WEIGHTS = 3 * 256 * 512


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
    for kernel, bits in zip(dense, [*BITS, FP8_ROWS_BITS], strict=True):
        assert kernel["bytes"] < 1.1 * WEIGHTS * bits / 8, kernel
    for gate_and_up, down, bits in zip(experts[::2], experts[1::2], BITS, strict=True):
        assert gate_and_up["bytes"] + down["bytes"] < 1.1 * EXPERT_WEIGHTS * bits / 8, down
