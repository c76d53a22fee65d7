"""Each implementation's time beside PyTorch's. One that is slow fails nothing."""

from __future__ import annotations

import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

from .programs import BENCHMARK, Failure, Programs, Skip

# Each runs in a process of its own, since a fault spoils that.
IMPLEMENTATIONS = ["own", "cuBLASLt", "cuDNN", "cuBLASLt FP8"]


def time_pytorch(programs: Programs, cases: list[Any]) -> dict[str, float]:
    """By the name of each case that PyTorch can run."""
    if importlib.util.find_spec("torch") is None:
        raise Skip(f"it is not installed for {sys.executable}")
    script = Path(__file__).with_name("torch_times.py")
    device = "cpu" if programs.emulate else "cuda"
    distinct = list({case["name"]: case for case in cases}.values())
    command = [sys.executable, str(script), device, json.dumps(distinct)]
    times: dict[str, float] = json.loads(programs.run(command, env=dict(os.environ)))
    return times


def run_benchmarks(programs: Programs, failures: list[str]) -> list[Any]:
    """The limits, if they were measured, and the cases."""
    found = []
    for index, name in enumerate(IMPLEMENTATIONS):
        command = programs.command(BENCHMARK, name, *["--tiny"] * programs.emulate)
        try:
            with programs.share(len(IMPLEMENTATIONS) + 1 - index):
                status, stdout, stderr = programs.attempt(command)
        except Failure as failure:
            status, stdout, stderr = 1, "", str(failure)
        if status != 0:
            failures.append(f"{name} FAILED: {stderr.strip()}")
        lines = [line for line in stdout.splitlines() if line.startswith("{")]
        found += [{**json.loads(line), "by": name} for line in lines]
    return found


def measure(programs: Programs, figures: dict[str, float]) -> str:
    failures: list[str] = []
    found = run_benchmarks(programs, failures)
    cases = [case for case in found if "name" in case]
    lines, peak_bytes = [], None
    for limits in (each for each in found if "name" not in each):
        flops, peak_bytes = limits["flops_per_second"], limits["bytes_per_second"]
        lines.append(f"measured limits: {flops / 1e12:.0f} TFLOP/s, {peak_bytes / 1e9:.0f} GB/s")
    try:
        pytorch = time_pytorch(programs, cases)
    except (Skip, Failure) as reason:
        pytorch = {}
        lines.append(f"PyTorch was not timed: {reason}")
    names = [case["name"] for case in cases]
    for case in sorted(cases, key=lambda case: names.index(case["name"])):
        name, seconds = case["name"], case["seconds"]
        tflops = case["flops"] / seconds / 1e12
        line = f"{name:32}{case['by']:13}{seconds * 1e6:10.1f} us{tflops:7.1f} TFLOP/s"
        if name == "causal prefill":
            figures["prefill TFLOP/s"] = max(tflops, figures.get("prefill TFLOP/s", 0))
        if peak_bytes is not None:
            share = case["bytes"] / seconds / peak_bytes
            line += f"{share:6.0%} of bandwidth"
            if name == "paged decode":
                figures["decode share"] = share
        if name in pytorch:
            line += (
                f"{pytorch[name] / seconds:7.2f} x PyTorch's speed ({pytorch[name] * 1e6:.1f} us)"
            )
        lines.append(line)
    if unused := [name for name in IMPLEMENTATIONS if all(case["by"] != name for case in cases)]:
        lines.append(f"no case was timed for {', '.join(unused)}")
    if failures:
        raise Failure("\n".join(lines + failures))
    return "\n".join(lines)
