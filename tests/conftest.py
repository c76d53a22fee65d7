import os
from pathlib import Path

import pytest

from tests.support.checkpoints import REAL_MODEL, download, write_llama
from tests.support.sanitizers import UNLOADABLE, reason_to_skip

pytest.register_assert_rewrite(
    "tests.package.installed", "tests.support.program", "tests.support.oracle"
)
collect_ignore = ["extended", *UNLOADABLE]
# The check at start-up would cost every engine on the emulator seconds, and would meet the faults
# that tests plant for the engine. `checked` in tests/support/cuda.py turns it on.
os.environ["LOCKSTEP_GPU_CHECK"] = "0"
# Such a chip rounds activations by default, which would hide small faults from the float32 oracles.
# Tests of that rounding ask for it.
if "avx512_bf16" in Path("/proc/cpuinfo").read_text().split():
    os.environ.setdefault("LOCKSTEP_CPU_ISA", "avx512")


def pytest_collection_modifyitems(items):
    for item in items:
        if reason := reason_to_skip(item.nodeid):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random bfloat16 Llama with 6 heads, a tokenizer and a chat template. Do not change it."""
    return write_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def real_model():
    """The folder of a published chat model, in the hub cache."""
    try:
        return download(REAL_MODEL)
    except Exception as error:  # The hub's client raises many kinds, with no common base.
        pytest.skip(f"cannot download {REAL_MODEL}: {error}")
