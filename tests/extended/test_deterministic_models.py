"""--deterministic on the CUDA emulator, for every family and every published format."""

import pytest

from tests.support.checkpoints import write_llama
from tests.support.cuda import needs_emulator
from tests.support.deterministic import check_same_bits
from tests.support.families import CONFIGS, ENCODER_DECODERS, write_family
from tests.support.quantized_formats import FORMATS, quantize

pytestmark = needs_emulator

RANKS = [2, 4, 3]  # Most of the tiny models have six heads.


@pytest.mark.parametrize("family", CONFIGS)
def test_every_family(tmp_path, family):
    """The longest prompt outgrows the windows."""
    ranks = RANKS[list(CONFIGS).index(family) % len(RANKS)]
    model = write_family(tmp_path, family)
    check_same_bits(model, ranks, longest=28, echo=family not in ENCODER_DECODERS)


@pytest.mark.parametrize("name", FORMATS)
def test_every_format(tmp_path, name):
    """Heads of 40 start inside blocks and groups."""
    sizes = {"hidden_size": 168, "intermediate_size": 304, "head_dim": 40, "num_hidden_layers": 1}
    stored, _ = quantize(write_llama(tmp_path / "original", **sizes), tmp_path, *FORMATS[name])
    check_same_bits(stored, 4)


@pytest.mark.parametrize("family", ["gpt_oss", "minimax_m2", "deepseek_v32"])
def test_experts_on_eight_ranks(tmp_path, family):
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8 if "deepseek" in family else 2}
    check_same_bits(write_family(tmp_path, family, **heads), 8)
