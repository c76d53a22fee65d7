"""The check at start-up on the CUDA emulator finds no fault in any family or published format."""

import re

import pytest

from tests.support.checkpoints import write_llama
from tests.support.cuda import checked, needs_emulator
from tests.support.families import CONFIGS, write_family
from tests.support.program import lockstep
from tests.support.quantized_formats import FORMATS, quantize

pytestmark = needs_emulator

# The models take these in turn.
MODES = [[], ["--deterministic"], ["--kv-cache-dtype", "fp8"], ["-tp", 3], []]


def check(model, cache, index):
    flags = ["--device", "cuda", "--dtype", "bfloat16", "--num-blocks", 64, "--max-model-len", 32]
    flags += ["--max-num-batched-tokens", 24, "--input-len", 2, "--output-len", 1]
    flags += ["--num-iters", 1, *MODES[index % len(MODES)]]
    said = lockstep("bench", model, *flags, env=checked(cache, multiprocessors=2)).stderr
    assert "decode attention: own" in said
    assert not re.search("dropped|unchecked", said), said


@pytest.mark.parametrize("family", CONFIGS)
def test_every_family(tmp_path, family):
    check(write_family(tmp_path / "model", family), tmp_path, list(CONFIGS).index(family))


@pytest.mark.parametrize("name", FORMATS)
def test_every_format(tmp_path, name):
    """Heads of 40 start inside blocks and groups."""
    sizes = {"hidden_size": 168, "intermediate_size": 304, "head_dim": 40, "num_hidden_layers": 1}
    stored, _ = quantize(write_llama(tmp_path / "original", **sizes), tmp_path, *FORMATS[name])
    check(stored, tmp_path, list(FORMATS).index(name))
