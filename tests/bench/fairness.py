"""How much one demanding client slows a short request, and how much memory it takes.

python -m tests.bench.fairness [CLIENT ...] [--model MODEL] [--seconds S]

With `--model tiny`, the test suite's model makes a client's whole demand in seconds.
"""

import argparse
import contextlib
import json
import random
import socket
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.bench.serving import COMPLETIONS, random_tokens
from tests.support.checkpoints import REAL_MODEL, download, write_llama
from tests.support.server import Server, http_bytes, wait_for

Body = dict[str, Any]

CHAT = "/v1/chat/completions"
MIB = 1 << 20
SEATS, LONG_PROMPT, TARGET = 256, 20_000, 5
SHORT = {"prompt": [100, 101, 102], "max_tokens": 2, "ignore_eos": True}
CACHED_SCHEMA = {"structured_outputs": {"json": {"type": "array", "items": {"type": "integer"}}}}
ENDLESS = {"prompt": [100], "max_tokens": 2000, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hello"}]
WORDY = {"messages": HELLO, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
# Of the server's own memory: what it may take for one more request of any size.
SLACK = 64 * MIB


@dataclass
class Client:
    """It sends its requests at once, and again each time that all have been answered."""

    requests: Callable[[], list[bytes]]
    bound: int = 0  # On the memory that it may add besides the cache's, by docs/limits.md.
    reads: bool = True
    short: Body | None = None


def post(body: Body) -> bytes:
    return bytes(http_bytes("POST", CHAT if "messages" in body else COMPLETIONS, body))


def regexes() -> list[bytes]:
    # The letter changes, since even a refusal is cached.
    forms = [{"regex": f".*{random.choice('abcdefghijklmnop')}.{{{20 + i}}}"} for i in range(16)]
    return [post({"prompt": [100], "structured_outputs": form}) for form in forms]


def any_of() -> list[bytes]:
    kinds = [
        {"type": "object", "properties": {"text": {"type": "string"}, f"key{i}": {"const": i}}}
        | {"required": ["text", f"key{i}"], "additionalProperties": False}
        for i in range(2000)
    ]
    form = {"json": {"anyOf": kinds}}
    return [post({"prompt": [100], "n": 16, "max_tokens": 64, "structured_outputs": form})]


def large_bodies() -> list[bytes]:
    body = b'{"prompt": [100], "x": [' + b"[]," * (16_000_000 // 3) + b"[]]}"
    return [http_bytes("POST", COMPLETIONS, body)] * 10


def long_prompt() -> list[bytes]:
    return [post({"prompt": random_tokens(random.Random(), LONG_PROMPT), "max_tokens": 1})]


FULL_BATCH = Client(lambda: [post(ENDLESS)] * (SEATS - 1))
CLIENTS = {
    # The first is refused at once, and the second is the largest that is not.
    "large-reply": Client(
        lambda: [post(WORDY | {"n": 1024, "max_tokens": count}) for count in (150, 120)], 512 * MIB
    ),
    "slow-reader": Client(
        lambda: [post(WORDY | {"n": 64, "max_tokens": 2000, "stream": True})], MIB, reads=False
    ),
    "many-choices": Client(lambda: [post(ENDLESS | {"n": SEATS})]),
    "long-prompt": Client(long_prompt),
    "regexes": Client(regexes, 768 * MIB, short=SHORT | CACHED_SCHEMA),
    "slow-masks": Client(any_of, 768 * MIB),
    "large-bodies": Client(large_bodies, 10 * 16 * MIB + 64 * MIB),
}


def keep_sending(server: Server, client: Client, stop: threading.Event) -> None:
    requests: list[bytes] = []
    while not stop.is_set():
        requests = requests if client.requests is large_bodies and requests else client.requests()
        with contextlib.ExitStack() as stack:
            connections = [stack.enter_context(server.connect()) for _ in requests]
            for connection, request in zip(connections, requests, strict=True):
                connection.sendall(request)
            if not client.reads:
                stop.wait()
            for connection in connections:
                await_reply(connection, stop)


def await_reply(connection: socket.socket, stop: threading.Event) -> None:
    connection.settimeout(0.2)
    while not stop.is_set():
        with contextlib.suppress(TimeoutError):
            connection.recv(1)
            return


def own_bytes(server: Server) -> int:
    """Rank 0's memory, less its cache, which is the largest mapping and fills as it is used."""
    cache = max(server.ranks[0].memory_maps(grouped=False), key=lambda each: each.size)
    return int(server.ranks[0].memory_info().rss - cache.rss)


def measure(model: Path, client: Client, seconds: float) -> tuple[list[float], int]:
    """The times of short requests, one after another, and the most memory that was added."""
    short = client.short or SHORT
    flags = ["--max-num-seqs", SEATS, "--kv-cache-memory-bytes", "2G", "--spec-method", "none"]
    with Server(model, *flags, threads=None) as server:
        server.complete(**ENDLESS | {"n": SEATS, "max_tokens": 2})
        server.complete(**short)
        before, peak, times = own_bytes(server), 0, []
        stop = threading.Event()

        def watch() -> None:
            nonlocal peak
            while not stop.wait(0.25):
                peak = max(peak, own_bytes(server) - before)

        threads = [threading.Thread(target=keep_sending, args=(server, client, stop))]
        threads.append(threading.Thread(target=watch))
        for thread in threads:
            thread.start()
        try:
            if client is FULL_BATCH:
                wait_for(lambda: server.metric("num_requests_running") == SEATS - 1)
            end = time.perf_counter() + seconds
            while time.perf_counter() < end:
                time.sleep(random.uniform(0.1, 0.5))
                start = time.perf_counter()
                server.complete(**short)
                times.append(time.perf_counter() - start)
        finally:
            stop.set()
            for thread in threads:
                thread.join()
    return times, peak


def with_long_context(model: str, folder: Path) -> Path:
    """The model, allowed a context that holds the long prompt. What it answers does not matter."""
    if model == "tiny":
        return Path(write_llama(folder, max_position_embeddings=LONG_PROMPT + 1))
    source = Path(model) if Path(model).is_dir() else download(model)
    for file in source.iterdir():
        if file.is_file() and file.name != "config.json":
            (folder / file.name).write_bytes(file.read_bytes())
    config = json.loads((source / "config.json").read_text())
    config["max_position_embeddings"] = max(config["max_position_embeddings"], LONG_PROMPT + 1)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(CLIENTS)}; all if left out")
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--seconds", type=float, default=20, help="beside each client")
    args = parser.parse_args()
    if unknown := set(args.names) - set(CLIENTS):
        parser.error(f"there is no client {unknown.pop()}")
    met = True
    with tempfile.TemporaryDirectory() as folder:
        model = with_long_context(args.model, Path(folder))
        usual = statistics.median(measure(model, FULL_BATCH, args.seconds)[0])
        print(f"beside a full batch: {usual:.3f} s; the target is at most {TARGET} times that")
        for name in args.names or CLIENTS:
            client = CLIENTS[name]
            times, added = measure(model, client, args.seconds)
            met &= max(times) <= TARGET * usual and added <= client.bound + SLACK
            print(
                f"{name}: median {statistics.median(times) / usual:.2f}, slowest of {len(times)} "
                f"{max(times) / usual:.2f}; {added / MIB:.0f} MiB added "
                f"(bound {(client.bound + SLACK) // MIB})",
                flush=True,
            )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
