"""Counts what a step asks of a GPU, with no GPU: launches, copies, waits and memory traffic from
the emulator's trace, and each kernel's registers and occupancy from the machine code."""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from tests.gpu_check import tiny_model
from tests.support.cuda import EMULATED_MODULE, MODULE
from tests.support.program import MPIRUN, PROGRAM

# Llama 3's heads, in a model small enough to emulate.
LAYERS = 2
CONFIG = {
    **tiny_model.CONFIG,
    "vocab_size": 8192,
    "hidden_size": 512,
    "intermediate_size": 512,
    "num_hidden_layers": LAYERS,
    "head_dim": 128,
}
PROMPT = 256
NEW_TOKENS = 5
SHARED_BYTES = {"sm_80": 164 << 10, "sm_90": 228 << 10}

LAUNCHES = ("kernel", "matmul", "collective")
SUBMITS = re.compile(r"Launch|Memcpy|Memset|cublasLtMatmul$|nccl(AllReduce|Broadcast|Send|Recv)")
WAITS = re.compile(r"Synchronize|Query")
ALLOCATES = re.compile(r"Malloc|HostAlloc|Create|Instantiate|GraphUpload")

Line = dict[str, Any]


@dataclass
class Step:
    """What one rank's host called, and what its device did."""

    calls: list[str]
    work: list[Line]

    def of_kind(self, *kinds: str) -> list[Line]:
        return [line for line in self.work if line["kind"] in kinds]

    def kernels(self, word: str) -> list[Line]:
        return [line for line in self.of_kind("kernel") if word in line["name"]]

    def counts(self) -> dict[str, int]:
        launches = self.of_kind(*LAUNCHES)
        norms = [i for i, line in enumerate(launches) if "add_norm" in line.get("name", "")]
        in_layer = Counter(line["kind"] for line in launches[norms[-3] : norms[-1]])
        counts = {
            "launches": len(launches),
            "launches in a layer, less collectives": in_layer["kernel"] + in_layer["matmul"],
            "collectives in a layer": in_layer["collective"],
            "launches outside a graph": sum(not line["in_graph"] for line in launches),
            "host submissions": sum(bool(SUBMITS.search(call)) for call in self.calls),
            "host waits": sum(bool(WAITS.search(call)) for call in self.calls),
            "allocations": sum(bool(ALLOCATES.search(call)) for call in self.calls),
            "copies and memsets on the device": len(self.of_kind("copy", "memset")),
        }
        for kind in ("upload", "download", "collective"):
            counts[f"{kind}s"] = len(self.of_kind(kind))
            counts[f"bytes in {kind}s"] = sum(line["bytes"] for line in self.of_kind(kind))
        return counts


@dataclass
class Run:
    prefill: Step
    first_decode: Step
    decode: Step


def output_of(*command: object, **options: Any) -> str:
    return str(subprocess.check_output(list(map(str, command)), text=True, **options))


@cache
def kernel_names() -> dict[int, str]:
    symbols = re.findall(r"(\w+) [tT] (.+)", output_of("nm", "-C", EMULATED_MODULE))
    return {int(address, 16): name for address, name in symbols}


def cut_into_steps(trace: Sequence[Line], device: int) -> list[Step]:
    """A step runs from the event before its embedding to the next step's. The host records events
    in the order in which the device passes them, which lines the two up."""
    own = [line for line in trace if line["device"] == device]
    calls = [line["call"] for line in own if "call" in line]
    work = [line for line in own if "kind" in line]
    records = [i for i, call in enumerate(calls) if call == "cudaEventRecord"]
    events, starts, in_graph = [], [], False
    for i, line in enumerate(work):
        in_graph = line["kind"] == "graph" or (in_graph and line["kind"] != "end of graph")
        line["in_graph"] = in_graph
        if line["kind"] == "event":
            events.append(i)
        if line["kind"] == "kernel":
            line["name"] = kernel_names()[line["entry"]]
            if re.search("embed_kernel|look_up_kernel", line["name"]):
                start = (records[len(events) - 1], events[-1])
                if start not in starts:  # A table in two forms has two look-ups.
                    starts.append(start)
    ends = [*starts[1:], (len(calls), len(work))]
    return [Step(calls[a:b], work[c:d]) for (a, c), (b, d) in zip(starts, ends, strict=True)]


def trace_request(ranks: int = 1, flags: Sequence[str] = (), prompt: int = PROMPT) -> Run:
    """Rank 0's steps for one top-p request, with a process for each emulated H100."""
    body = {"prompt": list(range(prompt)), "max_tokens": NEW_TOKENS, "ignore_eos": True}
    body.update(top_p=0.9, seed=1)
    request = {"custom_id": "0", "method": "POST", "url": "/v1/completions", "body": body}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(CONFIG))
        (folder / "in.jsonl").write_text(json.dumps(request) + "\n")
        env = {
            **os.environ,
            "LOCKSTEP_CUDA_MODULE": str(EMULATED_MODULE),
            "LOCKSTEP_GPU_CHECK": "0",
            "LOCKSTEP_EMULATOR_MULTIPROCESSORS": "132",
            "LOCKSTEP_EMULATOR_TRACE": str(folder / "trace.jsonl"),
        }
        files = ["-i", folder / "in.jsonl", "-o", folder / "out.jsonl"]
        model = [folder, "--load-format", "dummy", "--skip-tokenizer-init", "--device", "cuda"]
        limits = ["--num-blocks", 64, "--max-num-seqs", 1, "--max-num-batched-tokens", prompt]
        launcher = [*MPIRUN, "-np", ranks] if ranks > 1 else []
        arguments = [*model, *files, *limits, "--log-level", "warning", *flags]
        output_of(*launcher, PROGRAM, "batch", *arguments, env=env)
        trace = list(map(json.loads, (folder / "trace.jsonl").read_text().splitlines()))
    prefill, first_decode, _, decode, _ = cut_into_steps(trace, 0)[-NEW_TOKENS:]
    return Run(prefill, first_decode, decode)


def nvidia_tool(name: str) -> Path:
    files = metadata.files(f"nvidia-cuda-{name}") or []
    return next(Path(file.locate()) for file in files if file.name == name)


def cuobjdump(*flags: str) -> str:
    env = {**os.environ, "NVDISASM_PATH": str(nvidia_tool("nvdisasm").parent)}
    return output_of(nvidia_tool("cuobjdump"), *flags, MODULE, env=env)


@cache
def resources(chip: str) -> dict[str, tuple[int, int]]:
    """Each kernel's registers, and its bytes of local memory, which is where spills go."""
    dump = output_of("c++filt", input=cuobjdump("-res-usage", "-arch", chip))
    found = re.findall(r"Function (.+):\s+REG:(\d+) STACK:(\d+) .*LOCAL:(\d+)", dump)
    return {name: (int(regs), int(stack) + int(local)) for name, regs, stack, local in found}


def resident_blocks(chip: str, registers: int, threads: int, shared_bytes: int) -> int:
    """On one multiprocessor, whose four quarters deal registers to warps 256 at a time."""
    warps = -(-threads // 32)
    by_registers = 4 * (16384 // (-(-registers // 8) * 256)) // warps
    by_shared = SHARED_BYTES[chip] // (-(-shared_bytes // 128) * 128 + 1024)
    return min(by_registers, by_shared, 64 // warps, 32)


def resident_warps(chip: str, kernel: Line) -> int:
    threads: int = kernel["threads"]
    registers, _ = resources(chip)[kernel["name"]]
    return resident_blocks(chip, registers, threads, kernel["shared"]) * -(-threads // 32)


def short_name(kernel: Line) -> str:
    return str(re.findall(r"(\w+)_kernel", kernel["name"])[0])


def print_table(title: str, heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n")
    for row in [heads, ["---"] * len(heads), *rows]:
        print("|", " | ".join(map(str, row)), "|")


def traffic_rows(phase: str, step: Step) -> Iterable[Sequence[object]]:
    totals: dict[str, Counter[str]] = {}
    for kernel in step.of_kind("kernel"):
        figures = {key: kernel[key] for key in ("bytes", "least", "shared_atomics")}
        totals.setdefault(short_name(kernel), Counter()).update(figures, launches=1)
    for name, total in totals.items():
        moved, least = total["bytes"], total["least"]
        ratio = f"{moved / least:.2f}"
        yield phase, name, total["launches"], moved, least, ratio, total["shared_atomics"]


def resource_rows(steps: Iterable[Step]) -> Iterable[Sequence[object]]:
    kernels = {kernel["name"]: kernel for step in steps for kernel in step.of_kind("kernel")}
    for name, kernel in sorted(kernels.items(), key=lambda item: short_name(item[1])):
        columns = zip(
            *((*resources(chip)[name], resident_warps(chip, kernel)) for chip in SHARED_BYTES),
            strict=True,
        )
        pairs = [f"{older} / {newer}" for older, newer in columns]
        yield short_name(kernel), kernel["threads"], kernel["shared"], *pairs


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    runs = {
        "1 rank": trace_request(),
        "2 ranks": trace_request(2),
        "int4": trace_request(flags=["--quantization", "int4"]),
        "deterministic": trace_request(flags=["--deterministic"]),
    }
    steps = {f"{name}, prefill": run.prefill for name, run in runs.items()}
    steps |= {f"{name}, decode": run.decode for name, run in runs.items()}
    steps["1 rank, first decode"] = runs["1 rank"].first_decode
    counts = [step.counts() for step in steps.values()]
    print_table(
        f"One step on rank 0, with {LAYERS} layers and a prompt of {PROMPT} tokens (emulated)",
        ["", *steps],
        ([name, *(column[name] for column in counts)] for name in counts[0]),
    )
    print_table(
        "Global memory that our kernels move, in bytes (emulated)",
        ["step", "kernel", "launches", "moved", "least", "ratio", "shared atomics"],
        (
            row
            for name in steps
            if re.match(r"(1 rank|int4|deterministic), (?!first)", name)
            for row in traffic_rows(name, steps[name])
        ),
    )
    print_table(
        f"Kernels on {' / '.join(SHARED_BYTES)} (compiled)",
        ["kernel", "threads", "shared bytes", "registers", "local bytes", "resident warps of 64"],
        resource_rows(steps.values()),
    )


if __name__ == "__main__":
    main()
