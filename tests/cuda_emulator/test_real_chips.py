"""How work is split depends on the chip, so some operator tests run on real chips' shapes."""

import os
import subprocess

import pytest

from tests.support.cuda import emulated, needs_emulator
from tests.support.program import BUILD

TESTS = ["Attention.Decode", "Attention.HeadSizes", "Attention.LooseBounds", "Quantized.Matmul"]
TESTS += ["Experts.Run", "Attention.MixedBatch"]
TESTS += ["Latents.MultipliesEachHead", "Latents.ChoosesInTurns"]


@needs_emulator
@pytest.mark.parametrize(("arch", "multiprocessors"), [(90, 132), (86, 72)], ids=["H100", "A10"])
def test_kernels_that_plan_by_the_chip(arch, multiprocessors):
    names = ":".join(f"{name}/emulated" for name in TESTS)
    command = [BUILD / "tests" / "kernels_test", f"--gtest_filter={names}"]
    env = {**os.environ, **emulated(arch=arch, multiprocessors=multiprocessors)}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert f"[  PASSED  ] {len(TESTS)} tests." in result.stdout, result.stdout + result.stderr
