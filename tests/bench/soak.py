"""Sends mixed requests, with random disconnects, to a 2-rank job whose pool is too small.

python -m tests.bench.soak [--requests N] [--minutes M] [--seed S]

It fails unless every finished answer equals its answer alone, all blocks come back, and memory
stays flat.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tests.support.checkpoints import CORPUS, write_llama
from tests.support.server import Response, Server, wait_for

Body = dict[str, Any]
Answer = dict[int, tuple[str, list[int], list[float], str]]

CLIENTS = 32
# The longest request needs 20 blocks, and the clients together about six times the pool.
POOL = ["--block-size", "16", "--num-blocks", "40", "--max-num-batched-tokens", "96"]
REPEATS = 10  # How often each distinct request is sent, on average.
STAGES = 10  # Memory is read after each.
WARM_STAGES = 2
MOST_GROWTH = 0.05
SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["n"],
    "additionalProperties": False,
}
OPTIONS: list[Body] = [
    {"temperature": 0},
    {"top_p": 0.8},
    {"top_k": 20},
    {"n": 3},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"stop": ["the", "ks"]},
    {"priority": -1},
    {"cache_salt": "other"},
    {"structured_outputs": {"json": SCHEMA}},
]


def make_body(rng: random.Random) -> Body:
    """Most begin with one of a few prefixes."""
    body: Body = {"seed": rng.getrandbits(32), "max_tokens": rng.choice([1, 8, 24, 64])}
    for options in OPTIONS:
        if rng.random() < 0.15:
            body |= options
    if rng.random() < 0.3:
        words = rng.choices(CORPUS.split(), k=rng.randint(1, 8))
        content = CORPUS[: rng.choice([0, 80, 160])] + " ".join(words)
        body |= {"messages": [{"role": "user", "content": content}], "logprobs": True}
    else:
        prefix = random.Random(rng.randrange(6)).choices(range(3, 300), k=rng.choice([0, 48, 160]))
        body |= {"prompt": prefix + rng.choices(range(3, 300), k=rng.randint(1, 90)), "logprobs": 0}
    return body | {"return_token_ids": True}


def path_of(body: Body) -> str:
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def join_choices(replies: list[Body]) -> Answer:
    """Each choice's text, tokens, log-probabilities and reason, from a reply or its chunks."""
    answer: Answer = {}
    for choice in (choice for reply in replies for choice in reply["choices"]):
        text, tokens, logprobs, _ = answer.get(choice["index"], ("", [], [], ""))
        message = choice.get("message") or choice.get("delta") or {}
        scores = choice.get("logprobs") or {}
        answer[choice["index"]] = (
            text + (choice.get("text") or message.get("content") or ""),
            tokens + (choice.get("token_ids") or []),
            logprobs
            + scores.get("token_logprobs", [])
            + [entry["logprob"] for entry in scores.get("content") or []],
            choice["finish_reason"],
        )
    return answer


def visit(server: Server, body: Body, expected: Answer, rng: random.Random) -> str:
    """Plays one client, and says how that ended."""
    streams, luck = rng.random() < 0.5, rng.random()
    if luck < 0.02:
        server.json(path_of(body), body | {"max_tokens": 4000}, status=400)
        return "refused"
    with server.send(path_of(body), body | {"stream": streams}) as connection:
        if luck < 0.1:
            time.sleep(rng.random() * 0.05)
            return "disconnected"
        with Response(connection) as response:
            assert response.status == 200, response.read()
            if streams and luck < 0.25:
                next(response.events())
                return "disconnected"
            answer = join_choices(list(response.events()) if streams else [response.json()])
    if answer == expected:
        return "equal"
    print(f"{json.dumps(body)}\n  gave {answer}\n  not {expected}", file=sys.stderr)
    return "different"


@dataclass
class Report:
    outcomes: Counter[str] = field(default_factory=Counter)
    megabytes: list[float] = field(default_factory=list)  # Of both ranks, after each stage.
    seconds: float = 0
    preemptions: float = 0
    blocks_held: float = 0

    @property
    def growth(self) -> float:
        warm = self.megabytes[WARM_STAGES - 1 :] or self.megabytes
        return max(warm) / warm[0] - 1


def soak(model: Path, requests: int, minutes: float, seed: int) -> Report:
    rng = random.Random(seed)
    bodies = [make_body(rng) for _ in range(max(1, requests // REPEATS))]
    with Server(model, "--no-enable-prefix-caching", processes=0) as server:
        alone = [join_choices([server.complete(**body)]) for body in bodies]

    report = Report()
    with Server(model, *POOL) as server, ThreadPoolExecutor(CLIENTS) as clients:
        start = time.monotonic()

        def client(number: int) -> str:
            if time.monotonic() > start + 60 * minutes:
                return "unsent"
            own = random.Random(f"{seed} {number}")
            index = own.randrange(len(bodies))
            return visit(server, bodies[index], alone[index], own)

        for stage in range(STAGES):
            report.outcomes.update(clients.map(client, range(stage, requests, STAGES)))
            report.megabytes.append(sum(rank.memory_info().rss for rank in server.ranks) / 1e6)
        report.seconds = time.monotonic() - start
        counts = ("num_requests_running", "num_requests_waiting")
        wait_for(lambda: sum(map(server.metric, counts)) == 0)
        report.blocks_held = server.metric("kv_cache_blocks", state="used")
        report.preemptions = server.metric("num_preemptions_total")
    return report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--minutes", type=float, default=20, help="send nothing after this long")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        report = soak(write_llama(Path(folder)), args.requests, args.minutes, args.seed)
    print(", ".join(f"{count} {name}" for name, count in report.outcomes.most_common()))
    print(f"{report.seconds:.0f} s, {report.preemptions:.0f} preemptions")
    print(f"{report.blocks_held:.0f} blocks still held")
    print(f"resident MB: {' '.join(f'{size:.1f}' for size in report.megabytes)}")
    print(f"growth once warm: {report.growth:.1%} (at most {MOST_GROWTH:.0%})")
    faults = report.outcomes["different"] + report.outcomes["unsent"] + report.blocks_held
    return 0 if faults == 0 and report.preemptions > 0 and report.growth <= MOST_GROWTH else 1


if __name__ == "__main__":
    sys.exit(main())
