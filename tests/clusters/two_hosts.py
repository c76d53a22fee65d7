"""A job across two hosts. tests/network-check makes them, and runs this on the first."""

import subprocess
from pathlib import Path

import psutil
import pytest

from tests.clusters.processes import ranks, running
from tests.launch.server.bodies import COMPLETIONS, ENDLESS, EXACT, random_prompt
from tests.launch.test_cluster_scripts import assert_drains
from tests.support.faults import shared_files
from tests.support.program import ROOT, batch
from tests.support.server import Server, wait_for

BODY = {"prompt": random_prompt(0, 300), "max_tokens": 200, **EXACT}


@pytest.fixture
def server(tiny_model):
    wrapper = [ROOT / "launch" / "multi-node", "first:1,second:1"]
    with Server(tiny_model, "--step-timeout", 5, processes=0, wrapper=wrapper) as server:
        server.ranks = ranks()
        yield server


def assert_nothing_is_left():
    wait_for(lambda: not running("lockstep") + running("orted"))
    assert list(Path("/dev/shm").iterdir()) == []


def test_the_ranks_talk_over_tcp_and_give_one_ranks_bits(server, tiny_model):
    first, second = server.ranks
    networks = {Path(f"/proc/{rank.pid}/ns/net").readlink() for rank in server.ranks}
    assert len(networks) == 2
    assert shared_files(first) & shared_files(second) == set()

    before = psutil.net_io_counters(pernic=True)["cable"].bytes_recv
    reply = server.complete(**BODY)
    received = psutil.net_io_counters(pernic=True)["cable"].bytes_recv - before
    # Two layers have four sums, each of 72 doubles for every position.
    assert received > 4 * 72 * 8 * 499
    assert reply["choices"] == batch(tiny_model, [BODY])[0]["choices"]


@pytest.mark.parametrize("everyone", [False, True], ids=["script", "control group"])
def test_a_signal_drains_both_hosts(server, everyone):
    script = psutil.Process(server.process.pid)
    job = [script, *script.children(recursive=True)] if everyone else [script]
    assert_drains(server, lambda: [process.terminate() for process in job])
    assert_nothing_is_left()


def test_a_containers_first_process_drains(tiny_model):
    container = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    wrapper = [*container, ROOT / "launch" / "multi-node", "first:2"]
    with Server(tiny_model, processes=0, wrapper=wrapper) as server:
        [first] = psutil.Process(server.process.pid).children()
        assert_drains(server, first.terminate)
    assert_nothing_is_left()


@pytest.mark.parametrize("fault", ["stopped", "cut off"])
def test_the_second_host_fails(server, fault):
    events = server.request(COMPLETIONS, ENDLESS | {"stream": True}).events()
    next(events)
    try:
        if fault == "stopped":
            server.ranks[1].suspend()
        else:
            subprocess.run(["ip", "-netns", "second", "link", "set", "cable", "down"], check=True)
        assert "rank 1 gives no sign of life" in list(events)[-1]["error"]["message"]
        assert server.request("/health").status == 503
        wait_for(lambda: not running("lockstep"))
    finally:
        subprocess.run(["ip", "-netns", "second", "link", "set", "cable", "up"], check=True)
    assert server.wait() != 0
    assert_nothing_is_left()
