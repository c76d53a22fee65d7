"""Runs tests/gpu-check on the emulator, from a bundle that has been moved."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu_check.bundle import unpack
from tests.gpu_check.goals import GOALS, judge
from tests.gpu_check.programs import (
    BENCHMARK,
    LIST_GPUS,
    LOCKSTEP,
    NCCL_PROCESSES,
    REAL_SIZES,
    SUITES,
    Failure,
    Programs,
)
from tests.gpu_check.steps import STEPS, Machine, check_sanitizer, differing_wrappers
from tests.support.cuda import needs_emulator
from tests.support.program import BUILD, ROOT

SCRIPT = ROOT / "tests" / "gpu-check"


def gpu_check(script, folder, *flags, status=0, **variables):
    result = subprocess.run(
        [sys.executable, script, *flags],
        cwd=folder,
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def verdicts(output):
    return dict(re.findall(r"^([\w-]+): (passed|FAILED|skipped) ", output, re.MULTILINE))


def only(*steps):
    return [f"--skip={step}" for step in STEPS if step not in steps]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    gpu_check(SCRIPT, folder, "--build", BUILD, "--emulate", "--bundle", "packed")
    return (folder / "packed").rename(folder / "moved")


def test_without_a_gpu_it_says_so(tmp_path):
    output = gpu_check(SCRIPT, tmp_path, "--build", BUILD, status=77, CUDA_VISIBLE_DEVICES="")
    assert output.startswith("No GPU can be used, so nothing was checked: ")
    assert (tmp_path / "gpu-check.txt").read_text().startswith(output)


def test_without_a_build_it_says_what_to_do(tmp_path):
    assert "-DLOCKSTEP_TESTS=ON" in gpu_check(SCRIPT, tmp_path, "--build", tmp_path, status=1)


def test_only_ex2_may_differ_from_its_twin_and_only_a_little():
    twin = "mma 1 2\nex2 0 0.5\nldmatrix 7\n"
    assert differing_wrappers("mma 1 2\nex2 0 0.50000006\nldmatrix 7\n", twin) == []
    assert differing_wrappers("mma 1 2.0000002\nex2 0 0.501\n", twin) == ["mma", "ex2", "ldmatrix"]


@needs_emulator
def test_the_bundle_is_small_and_needs_none_of_this_machines_libraries(bundle):
    root = unpack(bundle)
    packed = [file for file in bundle.rglob("*") if not file.is_relative_to(root)]
    assert root != bundle
    assert sum(file.stat().st_size for file in packed) < 50e6
    assert not [file for file in root.rglob("*") if re.match("lib(cu[db]|nccl)", file.name)]
    programs = Programs(root, emulate=True)
    programs.allow(60)
    for name in [LOCKSTEP, BENCHMARK, LIST_GPUS, NCCL_PROCESSES, REAL_SIZES, *SUITES]:
        loader, *arguments = programs.command(name)
        listing = programs.run([loader, "--list", *arguments])
        libraries = [Path(path) for path in re.findall(r"(/\S+) \(0x", listing)]
        assert len(libraries) > 3
        assert [path for path in libraries if not path.is_relative_to(bundle)] == []


@needs_emulator
def test_every_step_runs_from_the_moved_bundle(bundle, tmp_path):
    machine = {"LOCKSTEP_EMULATOR_DEVICES": "2", "LOCKSTEP_EMULATOR_MULTIPROCESSORS": "2"}
    output = gpu_check(bundle / "gpu-check", tmp_path, "--emulate", **machine)
    assert verdicts(output) == {**dict.fromkeys(STEPS, "passed"), "sanitizer": "skipped"}
    assert "It shows nothing about a GPU" in output
    for line in (
        "causal prefill +own",
        "gate and up, a prompt +cuBLASLt",
        "FP8 gate and up, a prompt +cuBLASLt FP8",
        "int4 gate and up, a prompt +cuBLASLt",
        "experts, a prompt +own",
    ):
        assert re.search(rf"{line} .* x PyTorch's speed", output)
    assert (
        len(re.findall(r"(dense|FP8|experts), (1 request|128 requests|8k prefill): ", output)) == 9
    )
    assert len(re.findall(r"^    (met|NOT MET): ", output, re.MULTILINE)) == len(GOALS)
    assert "unchecked" not in (tmp_path / "gpu-check.txt").read_text()
    assert (tmp_path / "gpu-check.txt").read_text().startswith(output)


@needs_emulator
def test_a_step_that_fails_is_reported_and_the_others_still_run(tmp_path):
    flags = ["--build", BUILD, "--emulate", *only("ptx", "nccl", "sanitizer")]
    output = gpu_check(SCRIPT, tmp_path, *flags, status=1, LOCKSTEP_EMULATOR_NCCL_FAILURE="1:0")
    assert [verdicts(output)[step] for step in ("ptx", "nccl")] == ["passed", "FAILED"]
    assert "1 passed, 1 failed" in output
    assert "NCCL" in output.partition("nccl: FAILED")[2]


@needs_emulator
def test_nccl_runs_on_a_single_gpu(tmp_path):
    flags = ["--build", BUILD, "--emulate", *only("nccl")]
    output = gpu_check(SCRIPT, tmp_path, *flags, LOCKSTEP_EMULATOR_DEVICES="1")
    assert "share one GPU: all-reduce, gather, broadcast, all-reduce in a graph" in output
    refusing = {"LOCKSTEP_EMULATOR_DEVICES": "1", "LOCKSTEP_EMULATOR_NCCL_ABSENT": "1"}
    assert verdicts(gpu_check(SCRIPT, tmp_path, *flags, **refusing))["nccl"] == "skipped"


@needs_emulator
def test_a_gpu_that_is_too_old_is_none(tmp_path):
    flags = ["--build", BUILD, "--emulate"]
    assert "is sm_75" in gpu_check(SCRIPT, tmp_path, *flags, status=77, LOCKSTEP_EMULATOR_ARCH="75")


def test_each_goal_is_met_or_not_or_unmeasured():
    figures = {"dense, 1 request": 180, "deterministic, 1 request": 160, "dense, 8k prefill": 4e4}
    figures |= {"FP8, 8k prefill": 5.7e4, "prefill TFLOP/s": 599}
    verdicts = [line.partition(":")[0] for line in judge(figures)]
    assert verdicts == ["NOT MET", "not measured", "met", "not measured", "met", "NOT MET"]


def test_one_engine_run_that_fails_hides_no_other(tmp_path):
    rates = '{"decode_tokens_per_s": 200, "prefill_tokens_per_s": 3}'
    script(tmp_path / LIST_GPUS, "exit 1")
    script(tmp_path / LOCKSTEP, f"case $2 in */FP8) echo broken; exit 1;; esac; echo '{rates}'")
    output = gpu_check(SCRIPT, tmp_path, "--build", tmp_path, *only("engine-speed"), status=1)
    assert verdicts(output)["engine-speed"] == "FAILED"
    assert "experts, 8k prefill: 3.0 tokens/s" in output
    assert "met: an 8B model in bfloat16" in output


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def test_no_early_failure_costs_the_later_steps(tmp_path):
    script(tmp_path / LIST_GPUS, "exit 1")
    script(tmp_path / LOCKSTEP, "echo 'matmul FAILED: wrong'; exit 1")
    script(tmp_path / REAL_SIZES, "echo 'norm: ok'")
    flags = ["--build", tmp_path, *only("doctor", "real-sizes")]
    output = gpu_check(SCRIPT, tmp_path, *flags, status=1)
    assert [verdicts(output)[step] for step in ("doctor", "real-sizes")] == ["FAILED", "passed"]
    assert "matmul FAILED: wrong" in output


def test_a_step_has_its_time_after_another_has_overrun(tmp_path):
    programs = Programs(tmp_path, emulate=False)
    programs.allow(0)
    with pytest.raises(Failure, match="out of time"):
        programs.run(["sleep", "600"])
    programs.deadline -= 1000
    programs.allow(600)
    assert programs.run(["sh", "-c", "sleep 0.1; echo done"]) == "done\n"


@pytest.mark.parametrize("flag", ["--kernel-regex", "--kernel-name"])
def test_the_sanitizer_checks_only_our_kernels(tmp_path, monkeypatch, flag):
    script(tmp_path / LOCKSTEP, "")
    script(tmp_path / "bin" / "compute-sanitizer", f"echo '  {flag} arg'")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    programs = Programs(tmp_path, emulate=False)
    programs.allow(600)
    check_sanitizer(Machine(programs, tmp_path, "", 1, None))
    runs = [line for line in programs.log if " --tool " in line]
    assert len(runs) == 3
    assert all(f" {flag} kns=lockstep " in line for line in runs)
