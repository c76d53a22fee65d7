"""Each step returns what it found, or raises Failure or Skip."""

from __future__ import annotations

import json
import math
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from . import engine_speed, kernel_speed, tiny_model
from .programs import (
    EMULATED_PROBES,
    LIST_GPUS,
    LOCKSTEP,
    NCCL_PROCESSES,
    PROBES,
    REAL_SIZES,
    SUITES,
    Failure,
    Programs,
    Skip,
    toolkit_folders,
)

DOCTOR = ["doctor", "--device", "cuda"]
DOCTOR_FACT = re.compile(r"library|\S+ (product|attention) |experts |small all-reduce ")
FINDING_SECONDS = 15
CANNOT_RUN = 77


@dataclass
class Machine:
    programs: Programs
    scratch: Path
    description: str
    gpus: int
    first_gpu_gib: float | None
    say: Callable[[str], None] = print  # For a long step's lines, as they come.
    figures: dict[str, float] = field(default_factory=dict)  # What the goals are judged by.

    @property
    def ranks(self) -> int:
        return min(self.gpus, 3 if self.programs.emulate else tiny_model.HEADS)


@dataclass
class Step:
    run: Callable[[Machine], str]
    seconds: int


def find_machine(programs: Programs, scratch: Path) -> Machine:
    """Raises Skip if no GPU can be used. Whatever else goes wrong, the steps get their turn."""
    programs.allow(FINDING_SECONDS)
    command = programs.command(LIST_GPUS)
    try:
        status, stdout, _ = programs.attempt(command)
        if status == CANNOT_RUN:
            raise Skip(stdout.strip())
        report = json.loads(stdout)
    except (Failure, ValueError) as failure:
        description = f"The GPUs could not be listed, so the steps assume one: {failure}"
        return Machine(programs, scratch, description, 1, None)
    gpus = report["gpus"]
    lines = [report["versions"]]
    for gpu in gpus:
        gib = gpu["bytes"] / 2**30
        lines.append(f"gpu {gpu['index']}: {gpu['name']}, sm_{gpu['chip']}, {gib:.1f} GiB")
    return Machine(programs, scratch, "\n".join(lines), len(gpus), gpus[0]["bytes"] / 2**30)


def check_doctor(machine: Machine) -> str:
    programs = machine.programs
    status, stdout, stderr = programs.attempt(programs.command(LOCKSTEP, *DOCTOR))
    lines = stdout.splitlines()
    if status != 0:
        raise Failure("\n".join([*(line for line in lines if "FAILED" in line), stderr.strip()]))
    return "\n".join([*(line for line in lines if DOCTOR_FACT.match(line)), stderr.strip()])


def differing_wrappers(real: str, emulated: str) -> list[str]:
    """Only ex2 is approximate: the manual allows it 2 ulp, and its twin has half of one."""
    ours, twins = (
        {line.split()[0]: [float(word) for word in line.split()[1:]] for line in text.splitlines()}
        for text in (real, emulated)
    )

    def agree(name: str) -> bool:
        values, limit = ours.get(name, []), 3 * 2.0**-23 if name == "ex2" else 0
        return len(values) == len(twins[name]) and all(
            math.isclose(value, twins[name][i], rel_tol=limit) for i, value in enumerate(values)
        )

    return [name for name in twins if not agree(name)]


def check_ptx(machine: Machine) -> str:
    programs = machine.programs
    real = programs.run(programs.command(EMULATED_PROBES if programs.emulate else PROBES))
    emulated = programs.run(programs.command(EMULATED_PROBES))
    if differing := differing_wrappers(real, emulated):
        raise Failure(f"the GPU and the emulator disagree on {', '.join(differing)}")
    return "as in the emulator: " + ", ".join(line.split()[0] for line in real.splitlines())


def run_suite(machine: Machine, suite: str, pattern: str) -> str:
    programs, results = machine.programs, machine.scratch / "results.json"
    device = "emulated" if programs.emulate else "gpu"
    flags = [f"--gtest_filter={pattern}/{device}", f"--gtest_output=json:{results}"]
    programs.run(programs.command(suite, *flags, "--gtest_brief=1"))
    groups = json.loads(results.read_text())["testsuites"]
    outcomes = [test["result"] for group in groups for test in group["testsuite"]]
    if "COMPLETED" not in outcomes:
        raise Failure(f"{suite} ran no test on the GPU")
    return f"{suite}: {outcomes.count('COMPLETED')} passed, {outcomes.count('SKIPPED')} skipped"


def check_operators(machine: Machine) -> str:
    # The emulator runs all of these in the ordinary tests.
    pattern = "*Cop*" if machine.programs.emulate else "*"
    return "\n".join(run_suite(machine, suite, pattern) for suite in SUITES)


def check_model(machine: Machine) -> str:
    tiny_model.write_model(machine.scratch)
    runs = [("bfloat16", []), ("float16", ["--enforce-eager"])]
    if machine.ranks > 1:
        runs.append(("float16", ["-tp", str(machine.ranks)]))
    return "\n".join(
        tiny_model.compare_with_cpu(machine.programs, machine.scratch, *run) for run in runs
    )


def check_real_sizes(machine: Machine) -> str:
    programs = machine.programs
    # The emulator runs all of these in tests/extended.
    status, stdout, stderr = programs.attempt(
        programs.command(REAL_SIZES, *["norm"] * programs.emulate)
    )
    if status != 0:
        raise Failure((stdout + stderr).strip())
    return stdout.strip()


def check_nccl(machine: Machine) -> str:
    programs, ranks = machine.programs, str(max(machine.ranks, 2))
    status, stdout, stderr = programs.attempt(programs.command(NCCL_PROCESSES, ranks))
    if status == CANNOT_RUN:
        raise Skip(f"NCCL would not run two ranks on one GPU: {stdout.strip()}")
    if status != 0:
        raise Failure((stdout + stderr).strip())
    where = "that share one GPU" if machine.gpus == 1 else "with a GPU each"
    lines = [f"{ranks} processes {where}: {', '.join(stdout.splitlines())}"]
    if machine.gpus > 1:
        programs.run(programs.command(LOCKSTEP, *DOCTOR, "-tp", ranks))
        lines.append(f"lockstep doctor on {ranks} threads")
    if machine.gpus > 1 and not programs.is_bundle and shutil.which("mpirun"):
        launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        said = programs.run([*launcher, "-np", ranks, *programs.command(LOCKSTEP, *DOCTOR)])
        lines.append(f"lockstep doctor on {ranks} MPI processes")
        lines += re.findall(r"^small all-reduce .*", said, re.MULTILINE)
    return "\n".join(lines)


def check_sanitizer(machine: Machine) -> str:
    programs = machine.programs
    if programs.emulate:
        raise Skip("compute-sanitizer needs a real GPU")
    places = [None, *(str(toolkit / "bin") for toolkit in toolkit_folders())]
    found = [path for place in places if (path := shutil.which("compute-sanitizer", path=place))]
    if not found:
        raise Skip("compute-sanitizer is not installed")
    # cuBLAS's kernels would take most of the time, and what is found in them is not ours to mend.
    # The same goes for calls that the library expects to fail. CUDA 12.2 has an older flag.
    is_new = "--kernel-name" in programs.run([found[0], "--help"])
    only_ours = ["--kernel-name" if is_new else "--kernel-regex", "kns=lockstep"]
    only_ours += ["--report-api-errors", "no"]
    tools = ["memcheck", "racecheck", "synccheck"]
    for tool in tools:
        sanitizer = [found[0], "--tool", tool, "--error-exitcode", "1", *only_ours]
        # The check at start-up would spend the step's time on large shapes.
        unchecked = {**programs.environment(), "LOCKSTEP_GPU_CHECK": "0"}
        programs.run([*sanitizer, *programs.command(LOCKSTEP, *DOCTOR)], unchecked)
    return f"{', '.join(tools)} found nothing in our kernels under lockstep doctor"


def time_kernels(machine: Machine) -> str:
    return kernel_speed.measure(machine.programs, machine.figures)


def time_engine(machine: Machine) -> str:
    folder = machine.scratch / "benchmark"
    return engine_speed.measure(
        machine.programs, folder, machine.first_gpu_gib, machine.figures, machine.say
    )


# The most telling first. With the time for finding the GPUs, the limits add up to under 10 minutes,
# and a step also has what the earlier ones have left.
STEPS = {
    "ptx": Step(check_ptx, 10),
    "doctor": Step(check_doctor, 45),
    "model": Step(check_model, 45),
    "kernel-speed": Step(time_kernels, 65),
    "engine-speed": Step(time_engine, 200),
    "nccl": Step(check_nccl, 60),
    "real-sizes": Step(check_real_sizes, 50),
    "operators": Step(check_operators, 55),
    "sanitizer": Step(check_sanitizer, 50),
}
