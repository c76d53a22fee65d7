"""The front's soak, and what it costs.

python -m tests.bench.front soak [--requests N] [--minutes M] [--seed S]
python -m tests.bench.front cost [--streams N]

The soak sends mixed requests through `lockstep route` to three 2-rank jobs, while a random rank is
killed or stopped every few seconds. It fails unless every reply equals that of one undisturbed
server, and the front's memory stays flat. `cost` times requests with and without the front, and
then holds many streams open while a replica is killed.
"""

import argparse
import contextlib
import http.client
import json
import random
import re
import resource
import signal
import socket
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from tests.bench.soak import MOST_GROWTH, SCHEMA, STAGES, Body, Report, make_body, path_of
from tests.support.checkpoints import write_llama
from tests.support.front import Front, by_choice
from tests.support.server import Response, Server, wait_for

CLIENTS = 32
REPLICAS = 3
DISTINCT = 1000
FAULT_SECONDS = 3
SILENCE_SECONDS = 3
CACHED = re.compile(r'"(cached_tokens|cache_read_input_tokens|input_tokens)":\d+')
TOOL = {"type": "function", "function": {"name": "count", "parameters": SCHEMA}}


def make_request(rng: random.Random) -> tuple[str, Body]:
    body = make_body(rng) | {"stream": rng.random() < 0.5}
    luck = rng.random()
    if "messages" not in body or luck < 0.25:
        return path_of(body), body
    common = {key: body[key] for key in ("seed", "stream")}
    if luck < 0.5:
        choice = {"tools": [TOOL], "tool_choice": TOOL, "messages": body["messages"]}
        return path_of(body), common | choice | {"max_tokens": 64, "n": rng.choice([1, 2])}
    if luck < 0.75:
        return "/v1/messages", common | {"messages": body["messages"], "max_tokens": 48}
    return "/v1/responses", common | {"input": body["messages"], "max_output_tokens": 48}


def reply_of(server: Server, path: str, body: Body) -> tuple[int, str]:
    """All of it but its ids, its dates and what the cache held."""
    response = server.request(path, body)
    return response.status, by_choice(CACHED.sub("", response.read().decode()))


class Job(threading.Thread):
    """Starts a job again whenever it ends, as a cluster would."""

    def __init__(self, model: Path, done: threading.Event) -> None:
        super().__init__()
        self.model, self.done = model, done
        self.ranks: list[psutil.Process] = []
        self.place = socket.socket()  # Keeps the port for the next start.
        self.place.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.place.bind(("127.0.0.1", 0))
        self.port = self.place.getsockname()[1]

    def run(self) -> None:
        flags = ["--port", self.port, "--step-timeout", SILENCE_SECONDS]
        with self.place:
            while not self.done.is_set():
                with Server(self.model, *flags) as job:
                    self.ranks = job.ranks
                    while job.process.poll() is None and not self.done.wait(0.05):
                        pass
                    self.ranks = []


def disturb(jobs: list[Job], done: threading.Event, faults: Counter[str], seed: int) -> None:
    rng = random.Random(seed)
    while not done.wait(FAULT_SECONDS):
        if running := [job for job in jobs if job.ranks]:
            job, sent = rng.choice(running), rng.choice([signal.SIGKILL, signal.SIGSTOP])
            ranks, job.ranks = job.ranks, []
            with contextlib.suppress(psutil.NoSuchProcess, IndexError):
                rng.choice(ranks).send_signal(sent)
                faults[sent.name] += 1


def soak(model: Path, count: int, minutes: float, seed: int) -> bool:
    rng = random.Random(seed)
    requests = [make_request(rng) for _ in range(min(count, DISTINCT))]
    with Server(model, "--no-enable-prefix-caching", processes=0) as server:
        alone = [reply_of(server, *request) for request in requests]
    assert {status for status, _ in alone} == {200}

    report, done = Report(), threading.Event()
    faults: Counter[str] = Counter()
    jobs = [Job(model, done) for _ in range(REPLICAS)]
    threads = [*jobs, threading.Thread(target=disturb, args=[jobs, done, faults, seed])]
    flags = ["--health-check-timeout-secs", SILENCE_SECONDS, "--max-stored-response-bytes", "64K"]
    with contextlib.ExitStack() as stack:
        for thread in threads:
            thread.start()
            stack.callback(thread.join)
        stack.callback(done.set)
        front = stack.enter_context(Front([f"http://127.0.0.1:{job.port}" for job in jobs], *flags))
        clients = stack.enter_context(ThreadPoolExecutor(CLIENTS))
        start = time.monotonic()

        def client(number: int) -> str:
            if time.monotonic() > start + 60 * minutes:
                return "unsent"
            index = random.Random(f"{seed} {number}").randrange(len(requests))
            reply = reply_of(front, *requests[index])
            if reply == alone[index]:
                return "equal"
            print(f"{requests[index]}\n  gave {reply}\n  not {alone[index]}", file=sys.stderr)
            return "different"

        for stage in range(STAGES):
            report.outcomes.update(clients.map(client, range(stage, count, STAGES)))
            report.megabytes.append(front.ranks[0].memory_info().rss / 1e6)
        print(f"{dict(report.outcomes)} in {time.monotonic() - start:.0f} s; ranks: {dict(faults)}")
        reasons = ("died", "hung", "failed")
        resumed = {each: int(front.metric("resumptions_total", reason=each)) for each in reasons}
    print(f"resumptions: {resumed}")
    print(f"the front's resident MB: {' '.join(f'{size:.1f}' for size in report.megabytes)}")
    print(f"growth once warm: {report.growth:.1%} (at most {MOST_GROWTH:.0%})")
    return (
        report.outcomes["equal"] == count and any(resumed.values()) and report.growth <= MOST_GROWTH
    )


def first_token_seconds(connection: http.client.HTTPConnection) -> float:
    body = json.dumps({"prompt": [5, 6, 7], "max_tokens": 1, "stream": True})
    start = time.perf_counter()
    connection.request("POST", "/v1/completions", body.encode())
    response = connection.getresponse()
    response.readline()
    seconds = time.perf_counter() - start
    response.read()
    return seconds


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return float(times.user + times.system)


def cost(model: Path, streams: int) -> bool:
    endless = {"prompt": [5], "max_tokens": 4000, "ignore_eos": True, "stream": True}
    with (
        Server(model, "--spec-method", "none", processes=0) as replica,
        Front([replica.url]) as front,
    ):
        ways = [http.client.HTTPConnection(urlsplit(each.url).netloc) for each in (replica, front)]
        pairs = [[first_token_seconds(way) for way in ways] for _ in range(1000)]
        direct, routed = (1e3 * statistics.median(each) for each in zip(*pairs, strict=True))
        print(f"median ms to a first token: {direct:.2f} direct, {routed:.2f} through the front")
        before = cpu_seconds(front.ranks[0])
        for _ in range(16):
            front.request("/v1/completions", endless | {"max_tokens": 1000}).read()
        each = (cpu_seconds(front.ranks[0]) - before) / 16
        print(f"the front's CPU for each token of one stream: {each:.3f} ms")

    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    flags = ["-dp", 2, "--max-num-seqs", streams, "--max-num-batched-tokens", 2 * streams]
    flags += ["--health-check-timeout-secs", 60]
    with Front(model, *flags) as front, contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(front.send("/v1/completions", endless)) for _ in range(streams)
        ]
        for events in [stack.enter_context(Response(each)).events() for each in sockets]:
            next(events)
        megabytes = front.ranks[0].memory_info().rss / 1e6
        print(f"{front.json('/load')['server_load']} streams have tokens, in {megabytes:.0f} MB")
        lost, start = front.metric("replica_open_requests", engine="0"), time.monotonic()
        front.replica(0).kill()
        wait_for(lambda: front.metric("resumptions_total") >= lost)
        held = front.json("/load")["server_load"]
        print(f"{lost:.0f} moved in {time.monotonic() - start:.1f} s, and {held} are open")
    return bool(routed - direct < 1 and held == streams)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["soak", "cost"])
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--minutes", type=float, default=120, help="send nothing after this long")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--streams", type=int, default=4000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = write_llama(Path(folder))
        if args.what == "cost":
            return 0 if cost(model, args.streams) else 1
        return 0 if soak(model, args.requests, args.minutes, args.seed) else 1


if __name__ == "__main__":
    sys.exit(main())
