"""Lockstep beside llama.cpp and ik_llama.cpp, in turn, on the same shapes and cores.

python -m tests.bench.peers --llama-cpp DIR --ik-llama-cpp DIR [ROW ...]

Each DIR is a peer's source or build folder, in which llama-batched-bench and llama-simple have been
built for this machine. After a row's first round, a peer runs again only if it leads the peers in
prefill or in decode. The exit status is 1 if a target is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.bench.peers_files import Config, random_gguf, read_config, real_gguf
from tests.bench.peers_report import Results, Run, against_peers, chart, is_contender, rate, report
from tests.bench.peers_rows import (
    IK_LLAMA_CPP,
    LLAMA_CPP,
    OURS,
    ROWS,
    SHAPES,
    Row,
    Setup,
    parse_batched_bench,
    parse_lockstep,
    peer_speeds,
    setups_for,
)
from tests.support.checkpoints import REAL_MODEL, download
from tests.support.program import PROGRAM, command, lockstep

START = "start"
# Every side must give this answer, which also shows that they ran the same model.
PROMPT, PROMPT_TOKENS, ANSWER = "The capital of France is", 5, b"Paris"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "lockstep", "peers")


def find_program(folder: Path, name: str) -> Path:
    for place in (folder / "build" / "bin", folder / "bin", folder):
        if (place / name).is_file():
            return (place / name).resolve()
    raise FileNotFoundError(f"{folder} has no {name}; build that target of the peer first")


def seconds_to_answer(words: list[str], env: dict[str, str], folder: Path) -> float:
    start = time.perf_counter()
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=env, cwd=folder
    ) as process:
        assert process.stdout
        output = b""
        while ANSWER not in output:
            if not (more := os.read(process.stdout.fileno(), 1 << 16)):
                said = output[-2000:].decode(errors="replace")
                raise ValueError(f"{words[0]} did not answer {ANSWER.decode()}:\n{said}")
            output += more
        seconds = time.perf_counter() - start
        process.communicate()
    return seconds


class Bench:
    def __init__(self, args: argparse.Namespace, results: Results, scratch: Path) -> None:
        self.args, self.results, self.scratch = args, results, scratch
        folders = {LLAMA_CPP: args.llama_cpp, IK_LLAMA_CPP: args.ik_llama_cpp}
        self.peers: dict[str, Path] = {peer: path for peer, path in folders.items() if path}
        self.threads = str(args.threads)
        # One peer's llama-simple has no flag for threads.
        self.env = os.environ | {"OMP_THREAD_LIMIT": self.threads}

    def run_ours(self, row: Row, config: Config) -> Run:
        (self.scratch / "config.json").write_text(json.dumps(config))
        flags = ["--load-format", "dummy", "--device", "cpu", "--json", "--batch-size", row.batch]
        # The first token of an answer belongs to the prefill.
        flags += ["--input-len", row.prompt, "--output-len", row.steps + 1]
        flags += [] if row.weights == "16-bit" else ["--quantization", row.weights]
        done = lockstep("bench", self.scratch, *flags, "--threads", self.threads)
        speeds, limits = parse_lockstep(done.stdout)
        self.results.see(limits)
        return Run(OURS, "", speeds)

    def run_peer(self, setup: Setup, row: Row, config: Config) -> Run:
        name = f"{row.shape}-{config['num_hidden_layers']}-layers-{setup.file_type}.gguf"
        model = random_gguf(self.args.cache / name, config, setup.file_type)
        # llama.cpp gives each sequence a multiple of 256 slots.
        slots = row.batch * -(-(row.prompt + row.steps) // 256) * 256
        words = [find_program(self.peers[setup.peer], "llama-batched-bench"), "-m", model]
        words += ["-t", self.threads, "-tb", self.threads, "-c", slots, *setup.flags.split()]
        words += ["-npp", row.prompt, "-ntg", row.steps, "-npl", row.batch]
        # llama.cpp's logging thread now and then loses its last lines when the program ends.
        for _ in range(3):
            done = subprocess.run(
                list(map(str, words)),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                # This puts what they allocate in transparent huge pages, as ours is.
                env=self.env | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"},
                cwd=self.scratch,
                errors="replace",
            )
            if done.returncode != 0 or not done.stdout.rstrip().endswith("-|"):
                break
        rates = parse_batched_bench(done.stdout, row)
        return Run(setup.peer, setup.title, peer_speeds(rates, row, config, setup))

    def measure_row(self, name: str) -> None:
        row = ROWS[name]
        config = read_config(SHAPES[row.shape])
        config["num_hidden_layers"] = self.args.layers or config["num_hidden_layers"]
        runs = self.results.runs.setdefault(name, [])
        setups = [setup for peer in self.peers for setup in setups_for(peer, row, self.args.search)]

        def keep(run: Run) -> None:
            runs.append(run)
            speeds = f"prefill {rate(run, 0):.1f}, decode {rate(run, 1):.1f}"
            print(f"{row.title}: {speeds}: {run.side} {run.setup}", file=sys.stderr)

        for _ in range(self.args.rounds):
            keep(self.run_ours(row, config))
            for setup in [setup for setup in setups if is_contender(setup, runs)]:
                keep(self.run_peer(setup, row, config))

    def measure_start(self) -> None:
        folder = download(REAL_MODEL)
        model = str(real_gguf(self.args.cache / f"{folder.name}.gguf", folder))
        flags = ["-p", PROMPT, "--max-tokens", 1, "--temperature", 0, "--threads", self.threads]
        sides = {OURS: command("generate", folder, "--device", "cpu", *flags)}
        for peer, place in self.peers.items():
            sides[peer] = [str(find_program(place, "llama-simple")), "-m", model]
            if peer == LLAMA_CPP:
                sides[peer] += ["-n", "1", PROMPT]
            else:  # Its length counts the prompt.
                sides[peer] += ["-n", str(PROMPT_TOKENS + 1), "-p", PROMPT]
                sides[peer] += ["-t", self.threads, "-c", "256"]
        # The first round brings each side's files into the page cache.
        for counts in [False] + [True] * self.args.rounds:
            for side, words in sides.items():
                seconds = seconds_to_answer(words, self.env, self.scratch)
                if counts:
                    self.results.starts.setdefault(side, []).append(seconds)


def parse_arguments() -> argparse.Namespace:
    names = [*ROWS, START]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"{', '.join(names)}; all if left out")
    add("--llama-cpp", type=Path, metavar="DIR")
    add("--ik-llama-cpp", type=Path, metavar="DIR")
    add("--threads", type=int, default=2, help="every side runs on this many cores [2]")
    add("--rounds", type=int, default=3, help="take the best of this many; 0 only reports [3]")
    add("--search", action="store_true", help="try more of the peers' flags and file types")
    add("--layers", type=int, help="cut the models to this many layers, for a quick look")
    add("--cache", type=Path, default=CACHE, metavar="DIR", help=f"for GGUF files [{CACHE}]")
    add("--results", type=Path, metavar="FILE", help="add the runs to those kept here")
    add("--chart", type=Path, metavar="FILE", help="write the ratios as an SVG")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(names):
        parser.error(f"there is no row {unknown.pop()}; choose from {', '.join(names)}")
    if args.rounds > 0 and not (args.llama_cpp or args.ik_llama_cpp):
        parser.error("give the folder of a peer: --llama-cpp, --ik-llama-cpp, or both")
    if args.rounds > 0 and not PROGRAM.exists():
        parser.error(f"{PROGRAM} is missing; build it, or set LOCKSTEP_BUILD")
    if not 1 <= args.threads <= (cores := len(os.sched_getaffinity(0))):
        parser.error(f"--threads must be from 1 to {cores}, the cores that this process may use")
    args.rows = (args.rows or names) if args.rounds > 0 else []
    args.cache = args.cache.resolve()
    return args


def main() -> int:
    args = parse_arguments()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])
    args.cache.mkdir(parents=True, exist_ok=True)
    results = Results.load(args.results) if args.results and args.results.exists() else Results()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args, results, Path(scratch))
        for name in args.rows:
            try:
                bench.measure_start() if name == START else bench.measure_row(name)
            except (OSError, ValueError) as error:
                print(f"error: {error}", file=sys.stderr)
                return 2
            if args.results:
                results.save(args.results)
    text, met = report(results)
    print(text, end="")
    if args.chart and (comparisons := against_peers(results)):
        args.chart.write_text(chart(comparisons))
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
