"""What the prefix cache gains and what HTTP costs, on a real model and two ranks.

python -m tests.bench.serving [prefix] [streams] [--model MODEL] [--rounds N]
"""

import argparse
import random
import re
import selectors
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tests.support.checkpoints import REAL_MODEL
from tests.support.program import batch_line, lockstep
from tests.support.server import Server, http_bytes

Body = dict[str, Any]

COMPLETIONS = "/v1/completions"
PREFIX_TOKENS, QUESTION_TOKENS = 2000, 16
CLIENTS, REQUESTS, INPUT_TOKENS, OUTPUT_TOKENS = 32, 64, 16, 48
# With no prefix cache a round gains nothing from the one before, and with CLIENTS places `batch`
# runs as many at once as the server is given.
STREAM_FLAGS = ["--max-num-seqs", str(CLIENTS), "--no-enable-prefix-caching", "--spec-method=none"]


def random_tokens(rng: random.Random, count: int) -> list[int]:
    return rng.choices(range(100, 400), k=count)


def time_to_first_token(server: Server, prompt: list[int]) -> float:
    start = time.perf_counter()
    with server.request(COMPLETIONS, {"prompt": prompt, "max_tokens": 1, "stream": True}) as reply:
        assert next(reply.events())["choices"]
        return time.perf_counter() - start


def bench_prefix(model: str, rounds: int) -> bool:
    rng = random.Random(0)
    misses: list[float] = []
    hits: list[float] = []
    with Server(model, threads=None) as server:
        time_to_first_token(server, random_tokens(rng, 64))
        for _ in range(rounds):
            prefix = random_tokens(rng, PREFIX_TOKENS)
            for times in (misses, hits):
                prompt = prefix + random_tokens(rng, QUESTION_TOKENS)
                times.append(time_to_first_token(server, prompt))
    miss, hit = statistics.median(misses), statistics.median(hits)
    print(
        f"first token after a {PREFIX_TOKENS}-token prefix: {miss * 1e3:.0f} ms new, "
        f"{hit * 1e3:.0f} ms repeated: {miss / hit:.1f} times sooner (target 10)"
    )
    return miss / hit >= 10


def stream_seconds(server: Server, bodies: list[Body]) -> float:
    """Each client sends its next request when its last has ended.

    The clients share the server's cores, so they only collect bytes until the clock has stopped.
    """
    unsent = [http_bytes("POST", COMPLETIONS, body | {"stream": True}) for body in bodies]
    replies: list[bytearray] = []
    with selectors.DefaultSelector() as selector:

        def send_next(connection: Any) -> None:
            replies.append(bytearray())
            selector.register(connection, selectors.EVENT_READ, (connection, replies[-1]))
            connection.sendall(unsent.pop())

        start = time.perf_counter()
        for _ in range(CLIENTS):
            send_next(server.connect())
        while selector.get_map():
            for key, _ in selector.select():
                connection, reply = key.data
                received = connection.recv(1 << 16)
                assert received, f"the server closed a connection after {reply!r}"
                reply += received
                assert reply.startswith(b"HTTP/1.1 200"), reply
                if not reply.endswith(b"\r\n0\r\n\r\n"):
                    continue
                selector.unregister(connection)
                if unsent:
                    send_next(connection)
                else:
                    connection.close()
        seconds = time.perf_counter() - start
    assert all(reply.count(b'data: {"id"') == OUTPUT_TOKENS for reply in replies)
    return seconds


def batch_rate(model: str, bodies: list[Body]) -> float:
    """Tokens a second by the command's own clock, which starts once the model is loaded."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "in.jsonl")
        source.write_text("".join(batch_line(i, body) + "\n" for i, body in enumerate(bodies)))
        files = ["-i", source, "-o", Path(folder, "out.jsonl")]
        log = lockstep("batch", model, *files, *STREAM_FLAGS, processes=2).stderr
    found = re.search(rf"tokens in, {REQUESTS * OUTPUT_TOKENS} out \((\d+)/s\)", log)
    assert found, log
    return float(found[1])


def bench_streams(model: str, rounds: int) -> bool:
    rng = random.Random(0)
    settings = {"max_tokens": OUTPUT_TOKENS, "temperature": 0, "ignore_eos": True}
    bodies = [{"prompt": random_tokens(rng, INPUT_TOKENS), **settings} for _ in range(REQUESTS)]
    served, batched = [], []
    for _ in range(rounds):
        with Server(model, *STREAM_FLAGS, threads=None) as server:
            served.append(REQUESTS * OUTPUT_TOKENS / stream_seconds(server, bodies))
        batched.append(batch_rate(model, bodies))
    # A shared machine's speed drifts, so each round is compared with the one beside it.
    share = statistics.median(ours / theirs for ours, theirs in zip(served, batched, strict=True))
    for name, rates in ((f"{CLIENTS} streaming clients", served), ("batch", batched)):
        print(f"{name}: {', '.join(f'{rate:.0f}' for rate in rates)} tokens/s")
    print(f"streaming reaches {share:.1%} of batch (target 95%)")
    return share >= 0.95


def main() -> int:
    benchmarks = {"prefix": bench_prefix, "streams": bench_streams}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="prefix or streams; both if left out")
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--rounds", type=int, default=3, help="times to repeat each measurement")
    args = parser.parse_args()
    if unknown := set(args.names) - set(benchmarks):
        parser.error(f"there is no benchmark {unknown.pop()}")
    met = [benchmarks[name](args.model, args.rounds) for name in args.names or benchmarks]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
