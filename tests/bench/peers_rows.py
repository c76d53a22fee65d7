"""What is measured, the flags that each peer gets, and the arithmetic of a result."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from tests.bench.peers_files import Config, tensors_of
from tests.support.program import has_bfloat16_dot

OURS = "Lockstep"
LLAMA_CPP, IK_LLAMA_CPP = "llama.cpp", "ik_llama.cpp"
PHASES = ("prefill", "decode")

SHAPES = {
    "135M": Path(__file__).parent / "smollm2-135m",
    "1B": Path(__file__).parent / "llama-1b",
    "1B-A400M": Path(__file__).parent / "granite-1b-a400m",
}
BITS = {"F16": 16, "BF16": 16, "Q8_0": 8.5, "Q4_0": 4.5}

START_TARGET = 2.0


@dataclass(frozen=True)
class Row:
    shape: str
    weights: str
    prompt: int
    batch: int
    steps: int  # Of decoding, which starts at the prompt's depth.
    targets: tuple[float, float]  # The least ratio to the better peer, in each phase.

    @property
    def title(self) -> str:
        return f"{self.shape}, {self.weights}, {self.prompt} x {self.batch}"


ROWS = {
    "135m": Row("135M", "16-bit", 512, 1, 64, (1.3, 1.25)),
    "1b": Row("1B", "16-bit", 512, 1, 12, (1.15, 0.97)),
    "batch": Row("135M", "16-bit", 128, 16, 16, (1.3, 2)),
    "long": Row("135M", "16-bit", 4096, 1, 32, (1.3, 1.5)),
    "int8": Row("1B", "int8", 512, 1, 16, (1.05, 1.05)),
    "int4": Row("1B", "int4", 512, 1, 24, (1.05, 1.15)),
    "experts": Row("1B-A400M", "16-bit", 512, 1, 32, (1.2, 1.2)),
}


@dataclass(frozen=True)
class Setup:
    """One way to run a peer."""

    peer: str
    file_type: str
    flags: str

    @property
    def title(self) -> str:
        return f"{self.file_type} {self.flags}".strip()


FILE_TYPES = {"16-bit": ("F16", "BF16"), "int8": ("Q8_0",), "int4": ("Q4_0",)}
# The flags with which each peer has led on some chip, and others that a search tries. All keep a
# 16-bit cache, as we do.
FLAGS = {
    LLAMA_CPP: ["-lm none", "-lm none -fa off"],
    IK_LLAMA_CPP: ["-rtr -fa off", "-rtr", "-rtr -ub 128"],
}
OTHER_FLAGS = {
    LLAMA_CPP: ["-lm mmap", "-lm none -ub 128"],
    IK_LLAMA_CPP: ["--no-mmap", "-rtr -fa off -mqkv"],
}


def setups_for(peer: str, row: Row, search: bool) -> list[Setup]:
    file_types = FILE_TYPES[row.weights][: None if search or has_bfloat16_dot() else 1]
    flag_sets = FLAGS[peer] + (OTHER_FLAGS[peer] if search else [])
    return [Setup(peer, file_type, flags) for file_type in file_types for flags in flag_sets]


@dataclass(frozen=True)
class Speed:
    """One phase of one run, and the least work that it needs."""

    tokens_per_s: float
    flops_per_s: float
    bytes_per_s: float


@dataclass(frozen=True)
class Limits:
    flops_per_s: float
    bytes_per_s: float

    def share(self, speed: Speed) -> tuple[float, str]:
        """Of whichever limit is nearer."""
        return max(
            (speed.flops_per_s / self.flops_per_s, "peak"),
            (speed.bytes_per_s / self.bytes_per_s, "bandwidth"),
        )


def parse_lockstep(output: str) -> tuple[list[Speed], Limits]:
    """From `lockstep bench --json`."""
    result = json.loads(output)
    limits = Limits(result["peak_flops_per_s"], result["peak_bytes_per_s"])
    speeds = [
        Speed(
            result[f"{phase}_tokens_per_s"],
            result[f"{phase}_share_of_peak_flops"] * limits.flops_per_s,
            result[f"{phase}_share_of_bandwidth"] * limits.bytes_per_s,
        )
        for phase in PHASES
    ]
    return speeds, limits


def parse_batched_bench(output: str, row: Row) -> list[float]:
    """Tokens a second in each phase, from the table of `llama-batched-bench`."""
    lines = [line.strip("| \r").split("|") for line in output.splitlines() if line.startswith("|")]
    table = [[cell.strip() for cell in line] for line in lines]
    for cells in table[1:]:
        named = dict(zip(table[0], cells, strict=False))
        work = [named.get(column) for column in ("PP", "TG", "B")]
        if work == [str(row.prompt), str(row.steps), str(row.batch)]:
            return [float(named["S_PP t/s"]), float(named["S_TG t/s"])]
    raise ValueError(f"llama-batched-bench gave no result for {row.title}:\n{output[-2000:]}")


def peer_speeds(rates: list[float], row: Row, config: Config, setup: Setup) -> list[Speed]:
    """Counts a peer's work as `lockstep bench` counts ours."""
    shapes = [shape for _, _, shape in tensors_of(config)]
    weights = sum(math.prod(shape) for shape in shapes if len(shape) == 2)
    expert = sum(math.prod(shape[1:]) for shape in shapes if len(shape) == 3)
    weights += expert * config.get("num_experts_per_tok", 0)
    head = config["vocab_size"] * config["hidden_size"]
    per_head = config["num_hidden_layers"] * config["head_dim"]
    key_flops = 4 * per_head * config["num_attention_heads"]
    key_bytes = 4 * per_head * config["num_key_value_heads"]
    weight_bytes = weights * BITS[setup.file_type] / 8
    depth = row.prompt + (row.steps + 1) / 2
    per_token = [
        (
            2 * (weights - head + head / row.prompt) + key_flops * (row.prompt + 1) / 2,
            weight_bytes / (row.prompt * row.batch) + key_bytes,
        ),
        (2 * weights + key_flops * depth, weight_bytes / row.batch + key_bytes * depth),
    ]
    return [
        Speed(rate, rate * flops, rate * size)
        for rate, (flops, size) in zip(rates, per_token, strict=True)
    ]
