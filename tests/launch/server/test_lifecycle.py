"""Starting, idling, draining and dying. Most of these need a job of their own."""

import http.client
import os
import shutil
import signal
import time

import psutil
import pytest

from tests.launch.server.bodies import COMPLETIONS, ENDLESS, EXACT, token_ids
from tests.support.faults import TRANSPORTS
from tests.support.program import lockstep
from tests.support.server import Response, Server, alive, http_bytes, wait_for

STREAM = {"prompt": [5, 6, 7], "max_tokens": 1500, "stream": True, **EXACT}


def health(server):
    return server.request("/health").json().get("error", {"code": "ok"})["code"]


def endless_stream(server):
    events = server.request(COMPLETIONS, ENDLESS | {"stream": True}).events()
    next(events)
    return events


def ends_badly(events):
    try:
        return "error" in list(events)[-1]
    except (http.client.IncompleteRead, ConnectionError, AssertionError):
        return True  # The connection closed before [DONE].


def test_health_is_503_while_the_model_loads(tiny_model, tmp_path):
    # Loading waits on this pipe until the test writes the template into it.
    template = tmp_path / "template.jinja"
    os.mkfifo(template)
    with Server(tiny_model, "--chat-template", template, ready=False) as server:
        assert server.json("/health", status=503)["error"]["code"] == "loading"
        assert server.json(COMPLETIONS, {"prompt": "Hi"}, status=503)["error"]["code"] == "loading"
        template.write_text("{{ messages[0].content }}")
        wait_for(lambda: server.request("/health").status == 200)


def test_a_port_in_use_ends_every_rank(server, tiny_model):
    result = lockstep("serve", tiny_model, "--port", server.port, processes=2, status=2)
    assert f"cannot listen on 127.0.0.1 port {server.port}" in result.stderr


def test_a_damaged_model_ends_every_rank(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    os.truncate(folder / "model.safetensors", 5000)
    assert (
        "model.safetensors" in lockstep("serve", folder, "--port", 0, processes=2, status=2).stderr
    )


@pytest.mark.parametrize(
    "flag", [["--api-key", ""], ["--port", 70000], ["--idle-timeout", 0]], ids=lambda flag: flag[0]
)
def test_bad_flags(tiny_model, flag):
    assert flag[0] in lockstep("serve", tiny_model, "--port", 0, *flag, status=2).stderr


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_idle_ranks_use_under_two_percent_of_a_core(tiny_model, transport):
    def seconds():
        return [sum(rank.cpu_times()[:2]) for rank in server.ranks]

    with Server(tiny_model, env=TRANSPORTS[transport]) as server:
        server.complete(prompt="Hello")
        time.sleep(0.5)
        before = seconds()
        time.sleep(3)
        assert len(before) == 2
        assert all(now - then < 0.02 * 3 for then, now in zip(before, seconds(), strict=True))
        assert server.complete(prompt="Hello")["choices"]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1"])
def test_a_signal_drains_the_job(tiny_model, name):
    with Server(tiny_model) as server, server.connect() as idle, server.connect() as uploading:
        # A request counts from its header, so this one keeps the drain open until it is complete.
        upload = http_bytes("POST", COMPLETIONS, STREAM, {"Expect": "100-continue"})
        uploading.sendall(upload[:-5])
        assert b"100 Continue" in uploading.recv(100)
        running = server.request(COMPLETIONS, STREAM)

        # mpirun passes SIGUSR1 on. Slurm sends the others to each rank itself.
        for process in [server.process] if name == "SIGUSR1" else server.ranks:
            process.send_signal(getattr(signal, name))
        wait_for(lambda: health(server) == "draining")
        assert server.json(COMPLETIONS, STREAM, status=503)["error"]["code"] == "draining"
        assert server.json("/v1/models", status=503)["error"]["code"] == "draining"
        assert server.request("/metrics").status == 200

        uploading.sendall(upload[-5:])
        tokens = token_ids(running.events())
        assert len(tokens) == 1500
        assert token_ids(Response(uploading).events()) == tokens
        assert server.wait() == 0
        assert idle.recv(1) == b""


def test_a_second_signal_stops_at_once(tiny_model):
    with Server(tiny_model) as server:
        events = endless_stream(server)
        server.ranks[0].terminate()
        server.wait_for_log("draining 1 open")
        server.ranks[0].terminate()
        assert ends_badly(events)
        assert server.wait() == 1
        assert "stopped by a second signal" in server.log


def test_a_killed_rank_ends_the_job(tiny_model):
    with Server(tiny_model) as server:
        events = endless_stream(server)
        server.ranks[1].kill()
        wait_for(lambda: not any(map(alive, server.ranks)))
        assert ends_badly(events)
        assert server.wait() != 0


def test_an_engine_that_fails_answers_and_exits_with_1(tiny_model):
    # So that no spare memory is at hand when the plans grow.
    env = {"MALLOC_MMAP_THRESHOLD_": "4096", "MALLOC_TOP_PAD_": "0", "MALLOC_ARENA_MAX": "1"}
    with Server(tiny_model, env=env) as server:
        server.ranks[1].rlimit(psutil.RLIMIT_DATA, (4096, 4096))
        body = {"prompt": [[token] * 3000 for token in range(5, 9)], "n": 64}
        assert "rank 1" in server.json(COMPLETIONS, body, status=500)["error"]["message"]
        assert server.wait() == 1


@pytest.mark.parametrize("victim", ["mpirun", "rank 0"])
def test_no_rank_outlives_a_kill(tiny_model, victim):
    with Server(tiny_model) as server:
        (server.process if victim == "mpirun" else server.ranks[0]).kill()
        wait_for(lambda: not any(map(alive, server.ranks)))
