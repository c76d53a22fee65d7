"""Times PyTorch on the kernel benchmark's cases, in a JSON list, and prints their seconds by name.

Usage: torch_times.py cuda|cpu CASES. PyTorch gets dense 16-bit tensors, its best layout.
"""

from __future__ import annotations

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa


def make_attention(device: str, shape: dict[str, Any]) -> Callable[[], object]:
    def tensor(heads: int, tokens: int) -> torch.Tensor:
        size = (shape["sequences"], heads, tokens, shape["head_dim"])
        return torch.randn(size, device=device, dtype=getattr(torch, shape["dtype"]))

    group = shape["heads"] // shape["kv_heads"]
    keys, values = (tensor(shape["kv_heads"], shape["key_len"]) for _ in range(2))
    if shape["query_len"] == 1:
        # With a group's heads as the rows of one query, PyTorch too reads each key once.
        rows = tensor(shape["kv_heads"], group)
        return lambda: sdpa(rows, keys, values)
    queries = tensor(shape["heads"], shape["query_len"])
    keys, values = (each.repeat_interleave(group, dim=1) for each in (keys, values))
    return lambda: sdpa(queries, keys, values, is_causal=True)


def make_product(device: str, shape: dict[str, int]) -> Callable[[], object]:
    rows, weights = (
        torch.randn(shape[name], shape["inputs"], device=device, dtype=torch.float16)
        for name in ("rows", "outputs")
    )
    return lambda: rows @ weights.T


def make_experts(device: str, shape: dict[str, int]) -> Callable[[], object]:
    def tensor(rows: int, columns: int) -> torch.Tensor:
        return torch.randn(shape["count"], rows, columns, device=device, dtype=torch.float16) / 16

    rows, width = tensor(shape["rows"], shape["inputs"]), shape["width"]
    first, down = tensor(2 * width, shape["inputs"]), tensor(shape["inputs"], width)

    def work() -> torch.Tensor:
        gate, up = (rows @ first.mT).chunk(2, dim=-1)
        return ((torch.nn.functional.silu(gate) * up) @ down.mT).sum(dim=0)

    return work


def seconds(device: str, work: Callable[[], object]) -> float:
    """The median of five runs, in a graph on a GPU, as for our own kernels."""
    repeats = 1
    work()
    if device == "cuda":
        repeats, graph = 20, torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(repeats):
                work()
        work = graph.replay

    def timed() -> float:
        start = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeats

    timed()
    return statistics.median(timed() for _ in range(5))


if __name__ == "__main__":
    makers = {"attention": make_attention, "product": make_product, "experts": make_experts}
    times = {
        case["name"]: seconds(sys.argv[1], make(sys.argv[1], case[kind]))
        for case in json.loads(sys.argv[2])
        for kind, make in makers.items()
        if kind in case
    }
    print(json.dumps(times))
