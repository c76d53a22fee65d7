"""Two engines have the same fingerprint just where a request can move with the same bits."""

import pytest

from tests.support.c_api import call, text
from tests.support.checkpoints import write_llama
from tests.support.program import has_cpu_flag


def fingerprint(load, **options):
    return text(call("engine_info", load(dtype="auto", num_blocks=8, **options)).fingerprint)


def test_it_follows_the_formats_in_use_and_not_how_they_were_asked_for(load):
    default = fingerprint(load)
    assert fingerprint(load, tensor_parallel_size=3, block_size=32) == default
    assert fingerprint(load, kv_cache_dtype="bfloat16") == default
    others = [{"kv_cache_dtype": "float16"}, {"kv_cache_dtype": "fp8"}, {"quantization": "int8"}]
    others += [{"logprobs_mode": "processed_logprobs"}]
    assert len({default, *(fingerprint(load, **options) for options in others)}) == 5


@pytest.mark.skipif(not has_cpu_flag("avx2"), reason="this chip has no AVX2")
def test_it_follows_the_instruction_set(load, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_CPU_ISA", "avx2")
    first = fingerprint(load)
    monkeypatch.setenv("LOCKSTEP_CPU_ISA", "portable")
    assert fingerprint(load) != first


def test_it_follows_both_sets_of_longrope_factors(load, tmp_path):
    def with_factors(short, long):
        scaling = {"rope_type": "longrope", "original_max_position_embeddings": 64}
        scaling |= {"short_factor": [short] * 8, "long_factor": [long] * 8}
        return fingerprint(
            load, model=write_llama(tmp_path / f"{short}-{long}", rope_scaling=scaling)
        )

    assert len({with_factors(1, 4), with_factors(2, 4), with_factors(1, 8)}) == 3
