"""Many clients of different kinds at once. `tests/sanitize races` runs this under TSan."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.launch.server.bodies import CHAT, COMPLETIONS, ENDLESS, EXACT, HELLO, random_prompt
from tests.support.server import Server, wait_for

CLIENTS = 6
PREFIX = random_prompt("shared", 40)
PADDING = " " * (1 << 20)  # A body of this size is read on a thread of its own.


def whole(server, seed):
    body = EXACT | {"temperature": 1, "seed": seed, "n": 2, "max_tokens": 8}
    return server.complete(prompt=PREFIX + random_prompt(seed, 8), **body)["choices"]


def streamed(server, seed):
    body = {"messages": HELLO, "seed": seed, "max_tokens": 8, "stream": True}
    chunks = server.request(CHAT, body).events()
    return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)


def constrained(server, seed):
    pattern = f"[a-z]{{{12 + seed % 3}}}"
    reply = server.complete(prompt=[5], seed=seed, structured_outputs={"regex": pattern})
    assert re.fullmatch(pattern, reply["choices"][0]["text"])
    return reply["choices"]


def large(server, seed):
    body = f'{{"prompt": [5], "max_tokens": 2, "seed": {seed}}}{PADDING}'
    return server.json(COMPLETIONS, body.encode())["choices"]


def leaving(server, _):
    with server.request(COMPLETIONS, ENDLESS | {"n": 2, "stream": True}) as response:
        next(response.events())


def watching(server, _):
    return [server.request(path).status for path in ("/health", "/metrics", "/v1/models")]


@pytest.fixture
def threaded(tiny_model):
    """Two ranks of two threads in one process, where a sanitizer sees them all."""
    flags = ["-tp", 2, "--block-size", 16, "--max-num-seqs", 4, "--max-num-batched-tokens", 32]
    with Server(tiny_model, *flags, processes=0, threads=2) as running:
        yield running


def test_each_client_gets_what_it_would_alone(threaded):
    kinds = (whole, streamed, constrained, large, leaving, watching)
    calls = [(kind, seed) for seed in range(CLIENTS) for kind in kinds]

    def run(call):
        kind, seed = call
        return kind(threaded, seed)

    with ThreadPoolExecutor(2 * CLIENTS) as pool:
        together = list(pool.map(run, calls))
    assert together == list(map(run, calls))
    wait_for(lambda: threaded.metric("kv_cache_blocks", state="used") == 0)


def test_a_drain_finishes_every_open_stream(threaded):
    body = {"prompt": [5, 6], "max_tokens": 24, "stream": True, **EXACT}
    streams = [threaded.request(COMPLETIONS, body) for _ in range(CLIENTS)]
    threaded.ranks[0].terminate()
    assert [len(list(stream.events())) for stream in streams] == [24] * CLIENTS
    assert threaded.wait() == 0
