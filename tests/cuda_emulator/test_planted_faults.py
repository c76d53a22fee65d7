"""Drops each barrier, fence and wait for copies from the real kernels, one at a time."""

import os
import re
import subprocess

import pytest

from tests.support.cuda import emulated, needs_emulator
from tests.support.program import BUILD, ROOT

pytestmark = needs_emulator

WAIT = re.compile(r"^\s*(__syncthreads|__syncwarp|__threadfence|ptx::wait_copies<.+>)\(\);")
WAITS = [
    f"{source.relative_to(ROOT)}:{number}"
    for source in sorted((ROOT / "kernels" / "cuda").rglob("*.cu*"))
    for number, line in enumerate(source.read_text().splitlines(), 1)
    if WAIT.match(line)
]


def suite_tests_for(path):
    """The part of the operator suite that reaches a file's kernels."""
    if "attention/" in path:
        return ["Attention.MixedBatch", "Attention.RotatingOnTheWay*"]
    if "exact_sums" in path:
        return ["SameBits.MatmulAcrossInputShards"]
    if "handover" in path:
        return ["Attention.MixedBatch", "Quantized.Matmul"]
    if "latents/" in path:
        return ["Latents.Multiplies*", "Latents.ChoosesThe*"]
    if "quantized/" in path:
        return ["Quantized.Matmul"]
    if "operator_kernels" in path:
        return ["Operators.MergeInPlace", "Operators.ABadIndex*"]
    if "lora" in path:
        return ["Lora.*"]
    if "states/" in path:
        return ["Layers.SelfChecksPass"]
    if "experts/" in path:
        return ["Experts.Route", "Experts.Run"]
    return ["Layers.AddNorm*", "Sampling.*"]


def failed_tests(line, order):
    names = ":".join(f"{name}/emulated" for name in suite_tests_for(line))
    command = [BUILD / "tests" / "kernels_test", f"--gtest_filter={names}", "--gtest_fail_fast"]
    env = {**os.environ, **emulated(drop=line, order=order)}
    output = subprocess.run(command, env=env, capture_output=True, text=True).stdout
    assert "[ RUN      ]" in output
    return re.findall(r"\[  FAILED  \] (\S+)", output)


def test_dropping_a_line_with_no_wait_changes_nothing():
    assert any("attention" in wait for wait in WAITS)
    assert failed_tests("kernels/cuda/attention/flash.cuh:1", "reverse") == []


@pytest.mark.parametrize("wait", WAITS)
def test_a_dropped_wait_is_caught(wait):
    assert failed_tests(wait, "reverse") or failed_tests(wait, "forward")
