"""What a cached schema costs in decode speed, on a real model.

python -m tests.bench.structured_output [--model MODEL] [--rounds N] [--batch-size N ...]
"""

import argparse
import statistics
import sys
from typing import Any

from pydantic import BaseModel, Field

from tests.support.checkpoints import REAL_MODEL
from tests.support.server import Server

TOKENS = 48
TARGET = 0.05


class Book(BaseModel):  # type: ignore[misc]
    title: str = Field(max_length=60)
    author: str
    year: int = Field(ge=1400, le=2100)
    rating: float | None = Field(ge=0, le=5)


class Shelf(BaseModel):  # type: ignore[misc]
    # So many that no answer ends early.
    books: list[Book] = Field(min_length=8)


FORMAT = {"type": "json_schema", "json_schema": {"name": "s", "schema": Shelf.model_json_schema()}}
BODY = {
    "messages": [{"role": "user", "content": "List famous books as JSON."}],
    "max_tokens": TOKENS,
    "temperature": 0.7,
    "seed": 1,
}


def seconds_per_token(server: Server, body: dict[str, Any]) -> float:
    """By the engine's own clock, from each token of an answer to the next."""
    before = server.metric("inter_token_latency_seconds_sum")
    reply = server.complete(**body)
    assert reply["usage"]["completion_tokens"] == TOKENS * body["n"]
    total = server.metric("inter_token_latency_seconds_sum") - before
    return float(total / ((TOKENS - 1) * body["n"]))


def bench(server: Server, batch_size: int, rounds: int) -> bool:
    free: list[float] = []
    bound: list[float] = []
    sides: list[tuple[list[float], dict[str, Any]]] = [
        (free, {"ignore_eos": True}),
        (bound, {"response_format": FORMAT}),
    ]
    for _ in range(rounds):
        for times, fields in sides:
            times.append(seconds_per_token(server, BODY | fields | {"n": batch_size}))
        sides.reverse()
    costs = sorted(1 - a / b for a, b in zip(free, bound, strict=True))
    cost = statistics.median(costs)
    print(
        f"batch {batch_size}: {batch_size / statistics.median(free):.1f} tokens/s free, "
        f"{batch_size / statistics.median(bound):.1f} with a schema; the median pair loses "
        f"{cost:.1%} (from {costs[0]:.1%} to {costs[-1]:.1%}; target under {TARGET:.0%})"
    )
    return cost < TARGET


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--batch-size", type=int, nargs="+", default=[1, 16])
    options = parser.parse_args()
    with Server(options.model, "--spec-method", "none", processes=0, threads=None) as server:
        server.complete(**BODY, response_format=FORMAT)
        met = [bench(server, size, options.rounds) for size in options.batch_size]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
