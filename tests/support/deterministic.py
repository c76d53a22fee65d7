"""Runs the same few requests on the CUDA emulator, under schedules that differ."""

import numpy as np

from tests.support.cuda import emulated
from tests.support.program import batch

CUDA = ("--device", "cuda", "--dtype", "bfloat16", "--num-blocks", 64)
ALONE = ("--max-num-seqs", 1, "--max-num-batched-tokens", 20, "--no-enable-prefix-caching")
TOGETHER = ("--max-num-seqs", 2, "--max-num-batched-tokens", 7)
COMMON = {"max_tokens": 2, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}


def requests(longest, echo=True):
    """The last one finds its start in the prefix cache."""
    tokens = np.random.default_rng(1).integers(3, 400, longest + 20).tolist()
    return [
        {**COMMON, "prompt": tokens[:longest], "temperature": 0},
        {**COMMON, "prompt": tokens[-2:], "seed": 1, "top_p": 0.9, "echo": echo},
        {**COMMON, "prompt": tokens[:17] + tokens[-1:], "seed": 3, "logprobs": 2},
    ]


def replies(model, longest, *flags, echo=True, processes=0, env=None):
    env = emulated() | (env or {})
    return batch(model, requests(longest, echo), *CUDA, *flags, processes=processes, env=env)


def choices(*arguments, **options):
    return [reply["choices"] for reply in replies(*arguments, **options)]


def check_same_bits(model, ranks, *flags, longest=20, echo=True):
    """One at a time on one rank, against chunks side by side on several. Gives the first choice."""
    flags += ("--deterministic", "--num-blocks", 200, "--max-model-len", longest + 12)
    expected = choices(model, longest, *ALONE, *flags, echo=echo)
    assert choices(model, longest, *TOGETHER, *flags, "-tp", ranks, echo=echo) == expected
    return expected[0][0]
