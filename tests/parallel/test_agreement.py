"""Ranks that might differ do not."""

import re

import pytest

from tests.support import oracle
from tests.support.checkpoints import write_llama
from tests.support.program import BUILD, PROGRAM, batch, lockstep, unlike_ranks

SCORED = {"prompt": [5, 6, 7, 8], "logprobs": 2, "return_token_ids": True}


def test_four_heads_and_two_kv_heads_on_three_ranks(tmp_path):
    # Nor does 3 divide the vocabulary of 419 or this MLP.
    model = write_llama(tmp_path, num_attention_heads=4, intermediate_size=301)
    body = SCORED | {"temperature": 0, "max_tokens": 20, "ignore_eos": True}
    [one], [three] = batch(model, [body]), batch(model, [body], processes=3)
    assert three["choices"] == one["choices"]


def test_sampling_without_a_seed(tiny_model):
    # Had one rank gone on from another token, the later log-probabilities would be wrong.
    body = SCORED | {"temperature": 1, "max_tokens": 60, "n": 8, "logit_bias": {"1": 3}}
    [reply] = batch(tiny_model, [body], "--dtype", "float32", processes=2)
    assert len({tuple(choice["token_ids"]) for choice in reply["choices"]}) > 1
    for choice in reply["choices"]:
        assert oracle.logprob_error(tiny_model, choice) < 1e-3
        assert (choice["finish_reason"] == "stop") == (choice["token_ids"][-1] == 1)


def test_a_rank_of_another_version(tiny_model, tmp_path):
    version = re.search(r"\d+\.\d+\.\d+", lockstep("--version").stdout)[0]
    other = re.sub(r"\d", "9", version)
    for library in (BUILD / "lib").glob("liblockstep.so.*"):
        pattern = re.escape(version).encode() + rb"(?=\0)"
        patched, count = re.subn(pattern, other.encode(), library.read_bytes())
        if count == 0:
            pytest.skip("this compiler does not keep the version as a string of its own")
        (tmp_path / library.name).write_bytes(patched)

    rank = [PROGRAM, "generate", tiny_model, "--prompt", "Hello"]
    result = unlike_ranks(rank, ["env", f"LD_LIBRARY_PATH={tmp_path}", *rank])
    assert result.returncode == 2
    assert f"rank 1 has a different version of Lockstep ({other})" in result.stderr
