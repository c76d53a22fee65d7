"""On the CPU, a request's tokens and log-probabilities depend on nothing around it."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

from tests.support.program import (
    batch,
    command,
    has_bfloat16_dot,
    has_cpu_flag,
    lockstep,
    rounding_environments,
    unlike_ranks,
)
from tests.support.server import Server

ONE_AT_A_TIME = ("--threads", 1, "--max-num-seqs", 1, "--no-enable-prefix-caching")
FORMATS = {
    "default": (),
    "float32": ("--dtype", "float32"),
    "float16": ("--dtype", "float16", "--kv-cache-dtype", "float16"),
}
# Each is the number of MPI processes, and the flags.
ARRANGEMENTS = {
    "one batch": (0, ()),
    "3 threads, small chunks": (0, ("--threads", 3, "--max-num-batched-tokens", 7)),
    "large blocks": (0, ("--block-size", 128, "--max-num-batched-tokens", 2048)),
    "2 processes": (2, ("--block-size", 32)),
    "3 processes": (3, ("--max-num-batched-tokens", 50)),
    "5 processes": (5, ()),
    "4 thread ranks": (0, ("-tp", 4, "--threads", 2)),
    "6 thread ranks": (0, ("-tp", 6, "--max-num-seqs", 3)),
}


def requests():
    rng = np.random.default_rng(1)
    shared = rng.integers(3, 400, 70).tolist()
    styles = [
        {"temperature": 0},
        {"temperature": 1, "seed": 1, "echo": True},
        {"temperature": 0.8, "seed": 2, "top_k": 40, "top_p": 0.9, "n": 3},
        {"temperature": 1.3, "seed": 3, "min_p": 0.02, "repetition_penalty": 1.2},
        {"temperature": 0, "frequency_penalty": 0.5, "logit_bias": {"7": 2}},
    ]
    prompts = [rng.integers(3, 400, n).tolist() for n in (1, 15, 16, 17, 100, 1100)]
    prompts += [shared + rng.integers(3, 400, n).tolist() for n in (0, 9, 10, 40)]
    common = {"max_tokens": 30, "logprobs": 2, "ignore_eos": True, "return_token_ids": True}
    bodies = [{"prompt": p, **common, **styles[i % len(styles)]} for i, p in enumerate(prompts)]
    return bodies + bodies[-2:]


def choices(model, bodies, *flags, **options):
    return [reply["choices"] for reply in batch(model, bodies, *flags, **options)]


@cache
def alone(model, flags):
    return choices(model, requests(), *flags, *ONE_AT_A_TIME)


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize("formats", FORMATS)
def test_any_arrangement(tiny_model, formats, arrangement):
    processes, flags = ARRANGEMENTS[arrangement]
    got = choices(tiny_model, requests(), *FORMATS[formats], *flags, processes=processes)
    assert got == alone(tiny_model, FORMATS[formats])
    assert got[-4:-2] == got[-2:]


@pytest.mark.skipif(not has_bfloat16_dot(), reason="this chip has no AVX-512 BF16")
@pytest.mark.parametrize("env", rounding_environments())
def test_with_rounded_activations(tiny_model, env):
    expected = choices(tiny_model, requests(), *ONE_AT_A_TIME, env=env)
    assert expected != alone(tiny_model, ())
    for processes, flags in ARRANGEMENTS.values():
        got = choices(tiny_model, requests(), *flags, processes=processes, env=env)
        assert got == expected


@pytest.mark.skipif(not has_cpu_flag("avx2"), reason="this chip has no AVX2")
@pytest.mark.parametrize("sets", [("avx2", "portable"), ("portable", ""), ("", "avx2", "")])
def test_unlike_ranks_take_the_best_instruction_set_that_all_have(tiny_model, sets):
    words = ["generate", tiny_model, "-p", "Hello", "--device", "cpu", "--max-tokens", 20]
    words += ["--temperature", 0, "--logprobs", 1]
    shared = "portable" if "portable" in sets else "avx2"
    done = unlike_ranks(*(["env", f"LOCKSTEP_CPU_ISA={s}", *command(*words)] for s in sets))
    assert done.returncode == 0, done.stderr
    assert done.stdout == lockstep(*words, env={"LOCKSTEP_CPU_ISA": shared}).stdout
    assert f"cpu ({shared}," in done.stderr.lower()
    assert "warning" not in done.stderr


@pytest.mark.skipif(not has_bfloat16_dot(), reason="this chip has no AVX-512 BF16")
def test_one_rank_that_does_not_round_keeps_all_from_it(tiny_model):
    words = ["generate", tiny_model, "-p", "Hello", "--device", "cpu", "--max-tokens", 20]
    words += ["--temperature", 0, "--logprobs", 1]
    sets = ("avx512bf16", "avx512")
    done = unlike_ranks(*(["env", f"LOCKSTEP_CPU_ISA={s}", *command(*words)] for s in sets))
    assert done.returncode == 0, done.stderr
    assert done.stdout == lockstep(*words, env={"LOCKSTEP_CPU_ISA": "avx512"}).stdout


def test_ranks_that_share_no_memory(tiny_model):
    got = choices(tiny_model, requests(), processes=3, env={"LOCKSTEP_SHARED_MEMORY": "0"})
    assert got == alone(tiny_model, ())


@pytest.mark.parametrize("caching", ["--enable-prefix-caching", "--no-enable-prefix-caching"])
def test_after_preemption(tiny_model, caching):
    # No two sequences can finish side by side, and a request's three choices all start at once.
    bodies = [{**body, "prompt": body["prompt"][:12], "max_tokens": 90} for body in requests()[:6]]
    expected = choices(tiny_model, bodies, *ONE_AT_A_TIME)
    with Server(tiny_model, "--num-blocks", 8, caching) as server, ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda body: server.complete(**body)["choices"], bodies)) == expected
        assert server.metric("num_preemptions_total") > 0


def test_the_real_model(real_model):
    common = {"max_tokens": 12, "logprobs": 2, "return_token_ids": True}
    bodies = [
        {"prompt": "The capital of France is", "temperature": 0, "echo": True, **common},
        {"prompt": "Once upon a time, " * 8, "temperature": 1, "seed": 5, "top_p": 0.9, **common},
    ]
    expected = choices(real_model, bodies, *ONE_AT_A_TIME)
    for processes in (2, 3, 5):
        flags = ("--max-num-batched-tokens", 6 * processes)
        assert choices(real_model, bodies, *flags, processes=processes) == expected
