"""Checks the CUDA back end on this machine's GPUs, in under 10 minutes, and writes one report.

The exit status is 0 if nothing failed, 1 if something did, and 77 if there is no GPU.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import textwrap
import time
from pathlib import Path

from . import bundle, goals
from .programs import Failure, Programs, Skip
from .steps import STEPS, Machine, Step, find_machine

NO_GPU = 77


def default_root() -> Path:
    beside = Path(__file__).resolve().parents[1]
    if (beside / bundle.ARCHIVE).exists():
        return beside
    return Path(os.environ.get("LOCKSTEP_BUILD", beside.parent / "build"))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    add = parser.add_argument
    add("--build", type=Path, default=default_root(), metavar="DIR", help="the build folder")
    add("--report", type=Path, default=Path("gpu-check.txt"), metavar="FILE", help="[%(default)s]")
    add("--skip", action="append", default=[], choices=list(STEPS), help="leave out a step")
    add("--emulate", action="store_true", help="use the emulator, which tests only this script")
    add("--bundle", type=Path, metavar="DIR", help="pack the checks for another machine, and stop")
    return parser.parse_args()


def run_step(step: Step, machine: Machine) -> tuple[str, str]:
    """Gives the verdict, and the details."""
    try:
        return "passed", step.run(machine)
    except Skip as reason:
        return "skipped", str(reason)
    except Failure as failure:
        return "FAILED", str(failure)
    except (OSError, ValueError, LookupError) as error:
        return "FAILED", f"a program could not be run, or its output read: {error!r}"


def check(programs: Programs, skipped: list[str], report: Path) -> int:
    summary: list[str] = []

    def write() -> None:
        report.write_text("\n".join([*summary, "", "Everything that ran:", *programs.log]))

    def say(text: str) -> None:
        print(text, flush=True)
        summary.append(text)
        write()

    programs.on_output = write
    verdicts = []
    with tempfile.TemporaryDirectory() as scratch:
        programs.variables = {"LOCKSTEP_GPU_CHECK": "1", "LOCKSTEP_CACHE_ROOT": scratch}
        try:
            machine = find_machine(programs, Path(scratch))
        except Skip as reason:
            say(f"No GPU can be used, so nothing was checked: {reason}")
            return NO_GPU
        if programs.emulate:
            say("This run is emulated. It shows nothing about a GPU.")
        say(machine.description)
        machine.say = lambda line: say(f"  {line}")
        for name, step in STEPS.items():
            start = time.monotonic()
            programs.allow(step.seconds)
            programs.log.append(f"\n== {name}")
            verdict, details = ("skipped", "--skip") if name in skipped else run_step(step, machine)
            verdicts.append(verdict)
            say(f"{name}: {verdict} ({time.monotonic() - start:.0f} s)")
            say(textwrap.indent(details, "    "))
        say("Goals, which are for an H100:")
        say(textwrap.indent("\n".join(goals.judge(machine.figures)), "    "))
    counts = [f"{verdicts.count(word)} {word.lower()}" for word in ("passed", "FAILED", "skipped")]
    say(f"{', '.join(counts)}. The report is {report}.")
    return 1 if "FAILED" in verdicts else 0


def main() -> int:
    arguments = parse_arguments()
    root = arguments.build.resolve()
    try:
        if arguments.bundle is None:
            programs = Programs(bundle.unpack(root), arguments.emulate)
            return check(programs, arguments.skip, arguments.report)
        size = bundle.pack(root, arguments.bundle, arguments.emulate)
    except (Failure, OSError) as failure:
        print(f"error: {failure}", file=sys.stderr)
        return 1
    print(f"Packed {size / 1e6:.1f} MB. Copy {arguments.bundle} anywhere, and run its gpu-check.")
    return 0
