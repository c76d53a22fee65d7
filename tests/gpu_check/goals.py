"""The speeds that the CUDA back end aims for on an H100."""

from __future__ import annotations

from typing import NamedTuple


class Goal(NamedTuple):
    words: str
    least: float
    figure: str
    over: str | None = None  # The figure that it is a multiple of.


GOALS = [
    Goal("causal prefill attention, in TFLOP/s", 600, "prefill TFLOP/s"),
    Goal("paged decode, as a share of the bandwidth", 0.9, "decode share"),
    Goal("an 8B model in bfloat16, in tokens/s for one request", 170, "dense, 1 request"),
    Goal("an int4 prefill's speed over a 16-bit one's", 1, "int4, 8k prefill", "dense, 8k prefill"),
    Goal("an FP8 prefill's speed over a 16-bit one's", 1.4, "FP8, 8k prefill", "dense, 8k prefill"),
    Goal(
        "decode's speed with --deterministic over that without",
        0.9,
        "deterministic, 1 request",
        "dense, 1 request",
    ),
]


def judge(figures: dict[str, float]) -> list[str]:
    lines = []
    for goal in GOALS:
        if goal.figure not in figures or (goal.over and goal.over not in figures):
            lines.append(f"not measured: {goal.words}")
            continue
        value = figures[goal.figure] / (figures[goal.over] if goal.over else 1)
        verdict = "met" if value >= goal.least else "NOT MET"
        lines.append(f"{verdict}: {goal.words}, is {value:.3g}; the goal is {goal.least}")
    return lines
