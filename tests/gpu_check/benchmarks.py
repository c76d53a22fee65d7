"""The kernels' and the engine's speed. It is reported, and never fails a step."""

from __future__ import annotations

import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

from . import tiny_model
from .programs import BENCHMARK, LOCKSTEP, Failure, Programs, Skip

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 2048,
}
LLAMA_3_8B_GIB = 20


def time_pytorch(programs: Programs, cases: list[Any]) -> dict[str, float]:
    """By the name of each attention case that PyTorch can run."""
    if importlib.util.find_spec("torch") is None:
        raise Skip(f"it is not installed for {sys.executable}")
    shapes = {case["name"]: case["attention"] for case in cases if "attention" in case}
    shapes = {name: each for name, each in shapes.items() if each["cache_dtype"] == each["dtype"]}
    script = Path(__file__).with_name("torch_attention.py")
    device = "cpu" if programs.emulate else "cuda"
    command = [sys.executable, str(script), device, json.dumps(list(shapes.values()))]
    times = json.loads(programs.run(command, env=dict(os.environ)))
    return {name: times[index] for index, name in enumerate(shapes)}


def time_kernels(programs: Programs) -> str:
    report = json.loads(programs.run(programs.command(BENCHMARK, *["--tiny"] * programs.emulate)))
    peak_flops, peak_bytes = report["flops_per_second"], report["bytes_per_second"]
    lines = [f"measured limits: {peak_flops / 1e12:.0f} TFLOP/s, {peak_bytes / 1e9:.0f} GB/s"]
    try:
        pytorch = time_pytorch(programs, report["cases"])
    except (Skip, Failure) as reason:
        pytorch = {}
        lines.append(f"PyTorch was not timed: {reason}")
    for case in report["cases"]:
        name, seconds = case["name"], case["seconds"]
        lines.append(
            f"{name:32}{seconds * 1e6:10.1f} us{case['flops'] / seconds / 1e12:7.1f} TFLOP/s"
            f"{case['bytes'] / seconds / peak_bytes:6.0%} of bandwidth"
        )
        if name in pytorch:
            lines[-1] += f"  {pytorch[name] / seconds:.2f} x PyTorch's speed"
    return "\n".join(lines)


def time_engine(programs: Programs, folder: Path, gpu_gib: float | None) -> str:
    if not programs.emulate and gpu_gib is not None and gpu_gib < LLAMA_3_8B_GIB:
        raise Skip(f"an 8B model needs {LLAMA_3_8B_GIB} GiB, and the GPU has {gpu_gib:.1f}")
    sizes, title, tokens = ({}, "tiny", 4) if programs.emulate else (LLAMA_3_8B, "8B", 256)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({**tiny_model.CONFIG, **sizes}))
    flags = ["--load-format", "dummy", "--device", "cuda", "--max-num-batched-tokens", tokens]
    flags += ["--input-len", tokens, "--output-len", tokens, "--batch-size", 1, "--json"]
    result = json.loads(programs.run(programs.command(LOCKSTEP, "bench", folder, *flags)))
    return f"{title} bfloat16, one request: {result['decode_tokens_per_s']:.1f} tokens/s"
