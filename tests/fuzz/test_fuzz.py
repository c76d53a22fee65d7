"""Every seed of each fuzz target, and a fixed series of mutations."""

import pytest

from tests.fuzz.run import TARGETS, fuzz, program

RUNS = 3000


@pytest.mark.parametrize("name", TARGETS)
def test_a_brief_run(tmp_path, name):
    if not program(name).exists():
        pytest.skip("only tests/sanitize builds the fuzz targets")
    run = fuzz(name, tmp_path, "-seed=1", f"-runs={RUNS}", "-reload=0")
    assert run.returncode == 0, run.stderr
    assert f"executed_units: {RUNS}" in run.stderr
