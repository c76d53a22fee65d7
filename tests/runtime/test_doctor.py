import json
import os
from pathlib import Path

import pytest

from tests.support.cuda import emulated, needs_emulator
from tests.support.faults import TRANSPORTS
from tests.support.program import PROGRAM, lockstep, unlike_ranks

KERNELS = {"matmul", "prefill attention", "decode attention", "sampling"}
KERNELS |= {
    f"{kind} {name}"
    for kind in ("int8", "int4")
    for name in ("embed", "matmul, decode", "matmul, prefill")
}
COLLECTIVES = {"all-reduce", "gather", "broadcast"}
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def doctor(*flags, **options):
    """The facts by name, and each check's failure by device and name."""
    report = json.loads(lockstep("doctor", "--json", *flags, **options).stdout)
    facts = {fact["name"]: fact["value"] for fact in report["facts"]}
    return facts, {(check["device"], check["name"]): check["failure"] for check in report["checks"]}


def passed(checks, device):
    assert not any(checks.values())
    return {name for where, name in checks if where == device}


def test_without_a_gpu_it_checks_the_cpu_and_says_why_not_cuda():
    result = lockstep("doctor", env=NO_GPU)
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert {f"cpu {name} ok" for name in KERNELS} <= set(lines)
    assert any(line.startswith("cuda not checked: ") for line in lines)
    assert any(line.startswith("library ") and "liblockstep" in line for line in lines)


@pytest.mark.parametrize(("flags", "processes"), [(["-tp", 3], 0), ([], 3)])
def test_ranks_check_their_collectives(flags, processes):
    facts, checks = doctor("--device", "cpu", *flags, processes=processes)
    assert facts["ranks"] == f"3, as {'processes' if processes else 'threads'}"
    assert facts["rank 2"].startswith("cpu")
    assert passed(checks, "cpu") >= KERNELS | COLLECTIVES


@pytest.mark.parametrize(("device", "word"), [("cuda", "CUDA|GPU|driver"), ("tpu", "--device")])
def test_a_device_that_is_not_there_is_bad_usage(device, word):
    result = lockstep("doctor", "--device", device, "-tp", 2, env=NO_GPU, status=2)
    assert any(each in result.stderr for each in word.split("|"))
    assert result.stdout == ""


def two_doctors(first, second, *flags, env=None):
    """Each rank is the variables that it sets, and its own flags."""
    ranks = (["env", *names, PROGRAM, "doctor", *flags, *own] for names, own in (first, second))
    return unlike_ranks(*ranks, env=NO_GPU | (env or {}))


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("victim", [0, 1])
def test_a_silent_rank_ends_the_job_and_is_named(tmp_path, transport, victim):
    os.mkfifo(tmp_path / "module.so")  # Opening it waits for ever, as on a lost file system.
    ranks = [([], []), ([], [])]
    ranks[victim] = ([f"LOCKSTEP_CUDA_MODULE={tmp_path / 'module.so'}"], [])
    result = two_doctors(*ranks, "--step-timeout", "3", env=TRANSPORTS[transport])
    assert (result.returncode, result.stdout) == (1, "")
    assert any(f"rank {victim} {words}" in result.stderr for words in ("hangs", "gives no sign"))


@pytest.mark.parametrize(("device", "words"), [("tpu", "rank 1: --device"), ("cpu", "different")])
def test_one_ranks_flag_ends_every_rank(device, words):
    result = two_doctors(([], []), ([], ["--device", device]))
    assert result.returncode == 2
    assert words in result.stderr


@needs_emulator
@pytest.mark.parametrize(("flags", "processes", "ranks"), [(["-tp", 3], 0, 3), ([], 2, 2)])
def test_gpus_check_kernels_and_nccl(flags, processes, ranks):
    facts, checks = doctor(*flags, processes=processes, env=emulated(devices=ranks))
    assert len({facts[f"gpu {index}"] for index in range(ranks)}) == ranks
    assert "NCCL" in facts["cuda"]
    assert passed(checks, "cpu") >= KERNELS | COLLECTIVES
    assert passed(checks, "cuda") >= KERNELS | COLLECTIVES
    assert ("all-reduce in a graph" in passed(checks, "cuda")) == (processes > 0)
    assert not list(Path("/dev/shm").glob("*emulator*"))


@needs_emulator
def test_two_ranks_on_one_gpu_fail_the_set_up():
    _, checks = doctor("-tp", 2, env=emulated(devices=1), status=1)
    assert "ranks 0 and 1 are both on the GPU" in checks.pop(("cuda", "set-up"))
    assert passed(checks, "cpu") >= KERNELS


@needs_emulator
@pytest.mark.parametrize(("flags", "processes"), [(["-tp", 2], 0), ([], 2)])
def test_a_broken_link_ends_every_rank_and_is_named(flags, processes):
    env = emulated(nccl_failure="1:2")
    result = lockstep("doctor", "--device", "cuda", *flags, processes=processes, env=env, status=1)
    assert "rank 1" in result.stderr
    assert "NCCL" in result.stderr


@needs_emulator
def test_a_rank_that_fails_does_not_leave_its_message_to_rank_0():
    env = emulated(nccl_failure="1:2")
    result = lockstep("doctor", "--device", "cuda", processes=2, env=env, status=1)
    assert "[rank 1] rank 1: a NCCL collective failed" in result.stderr


@needs_emulator
@pytest.mark.parametrize(("flags", "processes"), [(["-tp", 2], 0), ([], 2)])
@pytest.mark.parametrize("absent", [0, 1])
def test_a_rank_that_cannot_join_nccl_is_named(flags, processes, absent):
    env = emulated(nccl_absent=absent)
    _, checks = doctor("--device", "cuda", *flags, processes=processes, env=env, status=1)
    cause = f"rank {absent}: connecting the GPUs with NCCL failed: a system call failed"
    assert checks == {("cuda", "set-up"): cause}


@needs_emulator
def test_a_gpu_that_is_too_old_is_listed_and_not_checked():
    facts, checks = doctor(env=emulated(devices=1, arch=75))
    assert "sm_75" in facts["gpu 0"]
    assert facts["cuda"].startswith("not checked: GPU 0 (Emulated GPU) is sm_75")
    assert passed(checks, "cuda") == set()
    assert "sm_75" in lockstep("doctor", "--device", "cuda", env=emulated(arch=75), status=2).stderr


@needs_emulator
def test_a_check_pins_memory_a_few_times_and_not_for_each_copy(tmp_path):
    _, checks = doctor("--device", "cuda", env=emulated(trace=tmp_path / "trace"))
    runs = 2 * len(passed(checks, "cuda"))
    assert runs <= (tmp_path / "trace").read_text().count('"cudaHostAlloc"') < 2 * runs
