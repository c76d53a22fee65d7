"""A job without MPI on two hosts. tests/network-check makes them, and runs this on the first."""

import contextlib
import subprocess
import sys

import psutil
import pytest

from tests.clusters.processes import running
from tests.clusters.two_hosts import BODY, assert_nothing_is_left
from tests.launch.server.bodies import COMPLETIONS, ENDLESS
from tests.launch.test_cluster_scripts import assert_drains
from tests.support.faults import shared_files
from tests.support.nodes import Node
from tests.support.program import ROOT, batch
from tests.support.server import Server

TOKEN = {"LOCKSTEP_JOB_TOKEN": "secret"}
ON_SECOND = (ROOT / "tests/clusters/enter-host", "second", "exec")


@contextlib.contextmanager
def job(model, *flags):
    flags += ("--nnodes", 2, "--master-addr", "first", "--step-timeout", 5, "--threads", 1)
    with (
        Node("serve", model, *flags, "--node-rank", 1, env=TOKEN, wrapper=ON_SECOND) as second,
        Server(model, *flags, processes=0, env=TOKEN) as server,
    ):
        yield server, second


@pytest.mark.parametrize(("flags", "share"), [(("-tp", 3), False), (("-pp", 2, "-tp", 2), True)])
def test_one_ranks_bits_and_a_drain(tiny_model, flags, share):
    expected = batch(tiny_model, [BODY])[0]["choices"]
    with job(tiny_model, *flags) as (server, second):
        assert bool(shared_files(psutil.Process(second.pid))) == share
        assert server.complete(**BODY)["choices"] == expected
        assert_drains(server, lambda: [rank.terminate() for rank in running("lockstep")])
        second.finish()
    assert_nothing_is_left()


def test_a_cut_cable_ends_both_nodes(tiny_model):
    with job(tiny_model, "-tp", 4) as (server, second):
        events = server.request(COMPLETIONS, ENDLESS | {"stream": True}).events()
        next(events)
        try:
            subprocess.run(["ip", "-netns", "second", "link", "set", "cable", "down"], check=True)
            assert "gives no sign of life" in list(events)[-1]["error"]["message"]
            assert "rank 0 gives no sign of life" in second.finish(1)[1]
            assert server.wait() == 1
        finally:
            subprocess.run(["ip", "-netns", "second", "link", "set", "cable", "up"], check=True)
    assert_nothing_is_left()


def test_torchrun_with_uneven_nodes(tiny_model):
    def torchrun(node, ranks):
        words = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nnodes=2"]
        return [*words, f"--node-rank={node}", f"--nproc-per-node={ranks}", "--master-addr=first"]

    words = ("generate", tiny_model, "-p", "Hello", "--temperature", 0, "--threads", 1)
    with (
        Node(*words) as alone,
        Node(*words, env=TOKEN, wrapper=torchrun(0, 1)) as first,
        Node(*words, env=TOKEN, wrapper=[*ON_SECOND, *torchrun(1, 2)]) as second,
    ):
        output, log = first.finish()
        assert "on 3 ranks" in log
        assert (output, second.finish()[0]) == (alone.finish()[0], "")
