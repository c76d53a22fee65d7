"""Lockstep beside vLLM's CPU build, in turn, with `vllm bench serve` as the client of both.

python -m tests.bench.beside_vllm [--vllm PROGRAM] [--model MODEL] [--rounds N]

PROGRAM is the `vllm` of an environment with the CPU build. The default is PyPI's package, which is
built for CUDA and so can only be the client. A vLLM that cannot serve here is reported and skipped.
The exit status is 1 if a target is missed.
"""

import argparse
import contextlib
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from tests.support.checkpoints import REAL_MODEL, download
from tests.support.environments import from_pypi
from tests.support.program import has_cpu_flag
from tests.support.server import Server, wait_for

Figures = dict[str, float]

CLIENTS, REQUESTS, INPUT_TOKENS, OUTPUT_TOKENS = 16, 64, 128, 64
NAME = "model"
SERVER_FLAGS = ["--served-model-name", NAME, "--max-model-len", "1024"]
SERVER_FLAGS += ["--max-num-seqs", str(CLIENTS), "--no-enable-prefix-caching"]
# Answers to random tokens repeat themselves, which would flatter our text lookup.
NO_DRAFTS = ["--speculative-config", '{"method": "none"}']
# So that vLLM reports nothing, and does not look for its own address by a route to the internet.
OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1"}
THROUGHPUT, TARGET = "output_throughput", 1.5
LATENCIES = {
    f"{rank}_{key}_ms": f"{name}, {rank} ms"
    for key, name in (("e2el", "whole answer"), ("ttft", "first token"), ("tpot", "each token"))
    for rank in ("median", "p99")
}
TITLES = {THROUGHPUT: "output tokens/s", **LATENCIES}
# The others only show where the time goes: a scheduler can trade one of them for the other.
LOWER = ("median_e2el_ms", "p99_e2el_ms")


class CannotServeError(Exception):
    pass


def answers(url: str) -> bool:
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True
    return False


@contextlib.contextmanager
def vllm_server(vllm: Path, model: Path) -> Iterator[str]:
    """The URL of a vLLM that computes on all the cores that we may use, as Lockstep does."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    words = [str(vllm), "serve", str(model), "--host", "127.0.0.1", "--port", str(port)]
    if has_cpu_flag("avx2") and not has_cpu_flag("avx512f"):
        words += ["--dtype", "float32"]  # Its oneDNN has no bfloat16 product there.
    defaults = {
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
    }
    env = defaults | dict(os.environ) | OFFLINE | {"VLLM_TARGET_DEVICE": "cpu"}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen([*words, *SERVER_FLAGS], env=env, stdout=log, stderr=log) as process,
    ):
        try:
            wait_for(lambda: process.poll() is not None or answers(url), timeout=3600)
            if process.returncode is not None:
                log.seek(0)
                errors = re.findall(r"(?m)(?:^|[])] )(\w+Error: .*)", log.read())
                raise CannotServeError(errors[0] if errors else f"status {process.returncode}")
            yield url
        finally:
            process.terminate()


def drive(vllm: Path, model: Path, url: str) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        flags = {
            "--base-url": url,
            "--model": model,
            "--served-model-name": NAME,
            "--dataset-name": "random",
            "--random-input-len": INPUT_TOKENS,
            "--random-output-len": OUTPUT_TOKENS,
            "--num-prompts": REQUESTS,
            "--max-concurrency": CLIENTS,
            "--num-warmups": CLIENTS,
            "--temperature": 0,
            "--percentile-metrics": "ttft,tpot,e2el",
            "--result-filename": result,
        }
        words = [str(vllm), "bench", "serve", "--ignore-eos", "--disable-tqdm", "--save-result"]
        words += [f"{flag}={value}" for flag, value in flags.items()]
        env = dict(os.environ) | OFFLINE
        run = subprocess.run(words, env=env, capture_output=True, text=True, check=False)
        assert run.returncode == 0, run.stdout + run.stderr
        report = json.loads(result.read_text())
    # The client leaves failed requests out of its figures, and still exits with 0.
    assert report["total_output_tokens"] == REQUESTS * OUTPUT_TOKENS, run.stdout + run.stderr
    return {key: report[key] for key in TITLES}


def misses(ours: Figures, theirs: Figures) -> list[str]:
    slow = [THROUGHPUT] if ours[THROUGHPUT] < TARGET * theirs[THROUGHPUT] else []
    return slow + [key for key in LOWER if ours[key] >= theirs[key]]


def medians(rounds: list[Figures]) -> Figures:
    return {key: statistics.median(each[key] for each in rounds) for key in TITLES}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", type=Path, metavar="PROGRAM")
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--rounds", type=int, default=3, help="the median of so many counts")
    args = parser.parse_args()
    vllm = args.vllm or from_pypi("vllm", "vllm==0.36.0") / "vllm"
    model = Path(args.model) if Path(args.model).is_dir() else download(args.model)

    our_rounds, their_rounds, skipped = [], [], False
    for _ in range(args.rounds):
        with Server(model, *SERVER_FLAGS, *NO_DRAFTS, processes=0, threads=None) as server:
            our_rounds.append(drive(vllm, model, server.url))
        if skipped:
            continue
        try:
            with vllm_server(vllm, model) as url:
                their_rounds.append(drive(vllm, model, url))
        except CannotServeError as error:
            print(f"vLLM is skipped, since {vllm} cannot serve on this CPU: {error}")
            print("Name the `vllm` of its CPU build with --vllm.")
            skipped = True

    ours = medians(our_rounds)
    if skipped:
        for key, title in TITLES.items():
            print(f"{title:24} Lockstep {ours[key]:8.1f}")
        return 0
    theirs = medians(their_rounds)
    missed = misses(ours, theirs)
    for key, title in TITLES.items():
        sides = f"Lockstep {ours[key]:8.1f}  vLLM {theirs[key]:8.1f}"
        print(f"{title:24} {sides}  {ours[key] / theirs[key]:.2f}{' missed' * (key in missed)}")
    print(f"The targets are {TARGET} times the tokens/s, and less time for a whole answer.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
