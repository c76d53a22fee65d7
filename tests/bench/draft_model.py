"""What a draft model gains in decode speed, beside what it gains in llama.cpp.

python -m tests.bench.draft_model [--llama-cpp DIR] [--rounds N] [--tasks NAME ...]

DIR is the peer's source or build folder, in which llama-batched-bench and llama-speculative-simple
have been built for this machine. The sides run in turn, and each one's best round counts.
"""

import argparse
import json
import os
import re
import subprocess
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import psutil

from tests.bench.peers import CACHE, find_program
from tests.bench.peers_files import real_gguf
from tests.bench.speculation import CHATS, MODEL, TASKS, Task, run
from tests.support.checkpoints import REAL_MODEL, download
from tests.support.server import Server

TOKENS = 64
TOP_K = 40  # The peer's default, without which it would sort the vocabulary for each draw.
GREEDY = {"max_tokens": TOKENS, "temperature": 0}
DRAFTED_TASKS = {
    "edit-code": Task(TASKS["edit-code"].prompts, 1, fields=GREEDY),
    "chat": Task(CHATS[:1], 1, fields=GREEDY),
    "sampled-chat": Task(CHATS[:1], 1, fields=GREEDY | {"temperature": 0.7, "top_k": TOP_K}),
}
PLAIN = "no drafts"
DRAFTS = {"model": REAL_MODEL, "num_speculative_tokens": 3}
OURS = {PLAIN: {"method": "none"}, "adaptive": DRAFTS, "always 3": DRAFTS | {"adaptive": False}}
# As ours adapts, the second stops at a draft that it is unsure of.
THEIRS = {"always 3": [], "p-min 0.6": ["--spec-draft-p-min", "0.6"]}

Figures = tuple[float, float]  # Tokens a second, and the share of the drafts that was accepted.


def run_ours(server: Server, task: Task) -> tuple[list[str], Figures]:
    def counters() -> list[float]:
        return [server.metric(f"spec_decode_num_{k}_tokens_total") for k in ("draft", "accepted")]

    before = counters()
    answers, speed = run(server, task)
    drafted, accepted = (after - start for after, start in zip(counters(), before, strict=True))
    return answers, (speed, accepted / max(drafted, 1))


class Peer:
    """llama.cpp, with both models in float16."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        CACHE.mkdir(parents=True, exist_ok=True)
        self.model, self.draft = (
            real_gguf(CACHE / f"{name.split('/')[1]}.gguf", download(name))
            for name in (MODEL, REAL_MODEL)
        )
        self.threads = min(psutil.cpu_count(logical=False) or 1, len(os.sched_getaffinity(0)))

    def numbers(self, program: str, flags: list[object], pattern: str) -> list[float]:
        words = [find_program(self.folder, program), "-m", self.model, "-c", 1024, "-lm", "none"]
        words += ["-t", self.threads, "-tb", self.threads, *flags]
        # Its logging thread now and then loses its last lines when the program ends.
        for _ in range(3):
            output = subprocess.run(
                list(map(str, words)),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"},
                errors="replace",
                check=False,
            ).stdout
            if found := re.search(pattern, output, re.DOTALL):
                return list(map(float, found.groups()))
        raise ValueError(f"{program} gave no result:\n{output[-2000:]}")

    def plain(self, prompt_tokens: int) -> Figures:
        flags = ["-npp", prompt_tokens, "-ntg", TOKENS, "-npl", 1, "--output-format", "jsonl"]
        return self.numbers("llama-batched-bench", flags, r'"speed_tg": ([\d.]+)')[0], 0

    def drafting(self, prompt: str, task: Task, more: list[str]) -> Figures:
        temperature = task.fields["temperature"]
        flags = ["-md", self.draft, "--spec-type", "draft-simple", "--spec-draft-n-max", 3, *more]
        flags += ["-p", prompt, "-n", TOKENS, "--seed", 1, "--temp", temperature]
        flags += ["--top-k", TOP_K, "--top-p", 1, "--min-p", 0]
        flags += ["--spec-draft-sampling", "probabilistic" if temperature else "greedy"]
        pattern = r"decoded .*?speed: *([\d.]+).*?accept += ([\d.]+)%"
        speed, percent = self.numbers("llama-speculative-simple", flags, pattern)
        return speed, percent / 100


def bench(name: str, servers: dict[str, Server], peer: Peer | None, rounds: int) -> None:
    task = DRAFTED_TASKS[name]
    messages = [{"role": "user", "content": task.prompts[0]}]
    tokens = servers[PLAIN].json("/tokenize", {"messages": messages})["tokens"]
    prompt = servers[PLAIN].json("/detokenize", {"tokens": tokens})["prompt"]
    figures: dict[tuple[str, str], list[Figures]] = defaultdict(list)
    answers = []
    for _ in range(rounds):
        for setup, server in servers.items():
            texts, ours = run_ours(server, task)
            answers.append(texts)
            figures["Lockstep", setup].append(ours)
        if peer:
            figures["llama.cpp", PLAIN].append(peer.plain(len(tokens)))
            for setup, flags in THEIRS.items():
                figures["llama.cpp", setup].append(peer.drafting(prompt, task, flags))
    assert all(texts == answers[0] for texts in answers), "drafts changed an answer"
    for (side, setup), runs in figures.items():
        speed, accepted = max(runs)
        line = f"{name}, {side}, {setup}: {speed:.1f} tokens/s (worst {min(runs)[0]:.1f})"
        if setup != PLAIN:
            line += f", {speed / max(figures[side, PLAIN])[0]:.2f} times, {accepted:.0%} accepted"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, metavar="DIR")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tasks", nargs="+", choices=DRAFTED_TASKS, default=list(DRAFTED_TASKS))
    options = parser.parse_args()
    peer = Peer(options.llama_cpp) if options.llama_cpp else None
    flags = (MODEL, "--max-model-len", 1024, "--num-blocks", 64, "--speculative-config")
    with ExitStack() as stack:
        servers = {
            setup: stack.enter_context(
                Server(*flags, json.dumps(config), processes=0, threads=None)
            )
            for setup, config in OURS.items()
        }
        for name in options.tasks:
            bench(name, servers, peer, options.rounds)


if __name__ == "__main__":
    main()
