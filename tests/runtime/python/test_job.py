"""Python's and C's hosts as the ranks of one job, with no launcher."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.runtime.python.conftest import PACKAGE
from tests.support.nodes import OVER_TCP, free_port
from tests.support.server import PATIENCE

# What a trainer's launcher leaves in a host's environment, and the library must not read.
FOREIGN = {"RANK": "7", "WORLD_SIZE": "9", "TORCHELASTIC_RUN_ID": "a", "LWS_GROUP_SIZE": "5"}
FOLLOWER = """
import signal, lockstep
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
job = lockstep.Job(1, 2, "localhost", {port}, token="secret")
try:
    for stages in {stages}:
        lockstep.LLM("{model}", job=job, pipeline_parallel_size=stages, threads=1).follow()
except RuntimeError as error:
    print(error)
"""


def python(script):
    env = os.environ | FOREIGN | OVER_TCP | {"PYTHONPATH": str(PACKAGE)}
    return subprocess.Popen([sys.executable, "-c", script], env=env, stdout=subprocess.PIPE)


def answer(lockstep, llm):
    params = lockstep.SamplingParams(seed=3, max_tokens=8, logprobs=2, ignore_eos=True)
    return llm.generate("Hello", params, use_tqdm=False)[0].outputs


def test_one_job_runs_engine_after_engine(lockstep, tiny_model, monkeypatch):
    for name, value in FOREIGN.items():
        monkeypatch.setenv(name, value)
    expected, port = answer(lockstep, lockstep.LLM(tiny_model)), free_port()
    with python(FOLLOWER.format(port=port, stages=[1, 2, 1], model=tiny_model)) as follower:
        job = lockstep.Job(0, 2, master_port=port, token="secret", timeout=PATIENCE)
        for stages in (1, 2, 1):
            llm = lockstep.LLM(tiny_model, job=job, pipeline_parallel_size=stages, threads=1)
            assert answer(lockstep, llm) == expected
            del llm
        del job
        assert (follower.stdout.read(), follower.wait()) == (b"", 0)


def test_a_follower_outlives_rank_0_and_is_told(lockstep, tiny_model):
    port = free_port()
    leader = f"""
import os, lockstep
llm = lockstep.LLM("{tiny_model}", job=lockstep.Job(0, 2, master_port={port}, token="secret"))
os._exit(0)
"""
    with python(leader), python(FOLLOWER.format(port=port, stages=[1], model=tiny_model)) as other:
        assert other.stdout.read().startswith(b"rank 0 has died")
        assert other.wait() == 0


def test_a_rank_that_leaves_before_loading_is_named(lockstep, tiny_model):
    port = free_port()
    with python(FOLLOWER.format(port=port, stages=[], model=tiny_model)):
        job = lockstep.Job(0, 2, master_port=port, token="secret", timeout=PATIENCE)
        with pytest.raises(RuntimeError, match="rank 1 has left the job"):
            lockstep.LLM(tiny_model, job=job)


def test_a_c_host_follows(lockstep, tiny_model):
    from tests.support.c_api import call, lib, new

    def follow():
        job = call("job_join_at", 1, 2, "127.0.0.1", port, "secret", PATIENCE)
        place = call("job_rank", job)
        engine = call("engine_create", new("options", model=tiny_model, job=job, threads=1))
        call("engine_follow", engine)
        lib.lockstep_engine_destroy(engine)
        lib.lockstep_job_destroy(job)
        return place

    port = free_port()
    with ThreadPoolExecutor(1) as pool:
        follower = pool.submit(follow)
        llm = lockstep.LLM(tiny_model, job=lockstep.Job(0, 2, master_port=port, token="secret"))
        got = answer(lockstep, llm)
        del llm
        assert follower.result() == [1, 2]
    assert got == answer(lockstep, lockstep.LLM(tiny_model))


def test_the_timeout_names_the_missing_and_ctrl_c_ends_the_wait(lockstep, run_python):
    with pytest.raises(RuntimeError, match="waiting for rank 1, rank 2;"):
        lockstep.Job(0, 3, master_port=free_port(), timeout=0.2)
    script = f"""
import signal, lockstep
signal.signal(signal.SIGALRM, signal.default_int_handler)
try:
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    lockstep.Job(0, 2, master_port={free_port()})
except KeyboardInterrupt:
    print("interrupted")
"""
    assert run_python(script) == "interrupted\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"rank": 2}, "the rank is 2"),
        ({"world_size": 0}, "world_size is 0"),
        ({"master_addr": "192.0.2.1"}, "needs a secret"),
        ({"timeout": float("nan")}, "timeout"),
    ],
)
def test_mistakes(lockstep, arguments, words):
    with pytest.raises(ValueError, match=words):
        lockstep.Job(**{"rank": 0, "world_size": 2} | arguments)
