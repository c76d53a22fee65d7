"""With --deterministic, a GPU's tokens and log-probabilities depend on nothing around them."""

from functools import cache

import numpy as np
import pytest

from tests.support import oracle
from tests.support.checkpoints import write_llama
from tests.support.cuda import emulated, needs_emulator
from tests.support.families import write_family
from tests.support.program import batch, command, lockstep, unlike_ranks

CUDA = ("--device", "cuda", "--dtype", "bfloat16", "--num-blocks", 64)
ALONE = ("--max-num-seqs", 1, "--max-num-batched-tokens", 20, "--no-enable-prefix-caching")
TOGETHER = ("--max-num-seqs", 2, "--max-num-batched-tokens", 7)
COMMON = {"max_tokens": 2, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
TOLERANCE = 0.25  # In a log-probability. bfloat16 keeps 8 bits.


def requests(longest):
    """The last one finds its start in the prefix cache."""
    tokens = np.random.default_rng(1).integers(3, 400, longest + 20).tolist()
    return [
        {**COMMON, "prompt": tokens[:longest], "temperature": 0},
        {**COMMON, "prompt": tokens[-2:], "seed": 1, "top_p": 0.9, "echo": True},
        {**COMMON, "prompt": tokens[:17] + tokens[-1:], "seed": 3, "logprobs": 2},
    ]


def replies(model, longest, *flags, processes=0, env=None):
    env = emulated() | (env or {})
    return batch(model, requests(longest), *CUDA, *flags, processes=processes, env=env)


def choices(*arguments, **options):
    return [reply["choices"] for reply in replies(*arguments, **options)]


@cache
def alone(model, longest, *flags):
    return choices(model, longest, *ALONE, *flags)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Neither its heads nor its MLP's units go evenly into eight ranks."""
    sizes = {"hidden_size": 40, "num_attention_heads": 10, "intermediate_size": 1100}
    return write_llama(tmp_path_factory.mktemp("llama"), num_hidden_layers=1, **sizes)


@needs_emulator
def test_any_batch_chunking_and_prefix_hit(tmp_path):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = write_llama(tmp_path, intermediate_size=32, **sizes)
    # So many keys make two spans.
    expected = alone(model, 260, "--deterministic", "--max-num-batched-tokens", 90)
    assert oracle.logprob_error(model, expected[0][0]) < TOLERANCE
    got = replies(model, 260, *TOGETHER, "--max-num-batched-tokens", 37, "--deterministic")
    assert got[-1]["usage"]["prompt_tokens_details"]["cached_tokens"] == 16
    assert [reply["choices"] for reply in got] == expected


@needs_emulator
@pytest.mark.parametrize(("threads", "processes"), [(1, 2), (4, 0), (8, 0)])
def test_any_rank_count(llama, threads, processes):
    flags = (*TOGETHER, "--deterministic", "-tp", processes or threads)
    assert choices(llama, 20, *flags, processes=processes) == alone(llama, 20, "--deterministic")


@needs_emulator
def test_without_the_flag_both_the_batch_and_the_ranks_change_the_bits(llama):
    assert choices(llama, 20, *TOGETHER) != alone(llama, 20)
    assert choices(llama, 20, *ALONE, "-tp", 2) != alone(llama, 20)


@needs_emulator
def test_vllms_variable_on_another_size_of_chip(llama):
    env = {"VLLM_BATCH_INVARIANT": "1"} | emulated(multiprocessors=3)
    assert choices(llama, 20, *TOGETHER, env=env) == alone(llama, 20, "--deterministic")


@needs_emulator
@pytest.mark.parametrize(
    "formats", ["--quantization int8 --kv-cache-dtype fp8", "--quantization int4"]
)
def test_quantised_weights(llama, formats):
    flags = ("--deterministic", *formats.split())
    assert choices(llama, 20, *TOGETHER, *flags, "-tp", 4) == alone(llama, 20, *flags)


# Between them: shared, latent and biased experts, norms across heads, sinks, latent attention with
# an indexer, and both recurrences.
FAMILIES = ["gpt_oss", "minimax_m2", "deepseek_v32", "qwen3_next", "nemotron_h-moe"]


@needs_emulator
@pytest.mark.parametrize("family", FAMILIES)
def test_other_blocks(tmp_path, family):
    model = write_family(tmp_path, family)
    flags = ("--deterministic", "--num-blocks", 200, "--max-model-len", 32)
    assert choices(model, 20, *TOGETHER, *flags, "-tp", 3) == alone(model, 20, *flags)


@needs_emulator
def test_ranks_must_all_have_it_or_none(llama):
    rank = command("generate", llama, "-p", "Hello", *CUDA, *TOGETHER)
    done = unlike_ranks(rank, ["env", "VLLM_BATCH_INVARIANT=1", *rank], env=emulated())
    assert done.returncode == 2
    assert "--deterministic" in done.stderr


def test_it_changes_nothing_on_the_cpu(llama):
    plain = batch(llama, requests(20), "--device", "cpu")
    flagged = batch(llama, requests(20), "--device", "cpu", "--deterministic")
    for key in ("choices", "system_fingerprint"):
        assert [reply.get(key) for reply in flagged] == [reply.get(key) for reply in plain]


def test_a_value_of_the_variable_that_means_nothing(llama):
    env = {"VLLM_BATCH_INVARIANT": "yes"}
    said = lockstep("generate", llama, "-p", "Hello", env=env, status=2).stderr
    assert 'VLLM_BATCH_INVARIANT is "yes"; use one of 0, 1' in said
