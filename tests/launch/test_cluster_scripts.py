"""What the launch scripts do on one host. tests/slurm-check and tests/network-check do the rest."""

import contextlib
import os
import re
import signal
import subprocess

import psutil
import pytest

from tests.launch.server.bodies import COMPLETIONS, ENDLESS, EXACT, token_ids
from tests.support.program import PROGRAM, ROOT
from tests.support.server import Response, Server, alive, http_bytes, wait_for

MULTI_NODE = [ROOT / "launch" / "multi-node", "localhost:2"]
STREAM = {"prompt": [5, 6, 7], "max_tokens": 300, "stream": True, **EXACT}


def run(script, *arguments):
    command = [ROOT / "launch" / script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def test_multi_node_starts_each_hosts_ranks(tiny_model):
    result = run("multi-node", "localhost:3", PROGRAM, "generate", tiny_model, "--prompt", "Hi")
    assert result.returncode == 0, result.stderr
    assert "on 3 ranks" in result.stderr


@contextlib.contextmanager
def serving(model, wrapper=MULTI_NODE):
    """A server in a process group of its own, and all of its processes, the script first."""
    # Whatever started the tests may ignore SIGINT, and a script cannot undo that.
    wrapper = ["setsid", "env", "--default-signal", *wrapper]
    with Server(model, processes=0, wrapper=wrapper) as server:
        script = server.ranks[0]
        yield server, [script, *script.children(recursive=True)]


def assert_drains(server, stop):
    with server.connect() as uploading:
        # A request counts from its header, so this one keeps the drain open until it is complete.
        upload = http_bytes("POST", COMPLETIONS, STREAM, {"Expect": "100-continue"})
        uploading.sendall(upload[:-5])
        assert b"100 Continue" in uploading.recv(100)
        stop()
        server.wait_for_log("draining 1 open")
        # It is still open after mpirun would have killed it, and after the script's first reminder.
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(3)
        uploading.sendall(upload[-5:])
        assert len(token_ids(Response(uploading).events())) == STREAM["max_tokens"]
    assert server.wait() == 0


@pytest.mark.parametrize(
    "stop",
    [
        lambda job: job[0].terminate(),
        lambda job: job[0].send_signal(signal.SIGUSR1),
        lambda job: os.killpg(job[0].pid, signal.SIGINT),
        lambda job: [process.terminate() for process in reversed(job)],
    ],
    ids=["SIGTERM", "SIGUSR1", "Ctrl-C", "systemd"],
)
def test_a_signal_to_multi_node_drains(tiny_model, stop):
    with serving(tiny_model) as (server, job):
        assert_drains(server, lambda: stop(job))
        assert not any(map(alive, job))


@pytest.mark.parametrize("last", [signal.SIGTERM, signal.SIGKILL], ids=lambda last: last.name)
def test_a_second_signal_or_a_kill_leaves_nothing_running(tiny_model, last):
    with serving(tiny_model) as (server, job), server.send(COMPLETIONS, ENDLESS | {"n": 256}):
        wait_for(lambda: server.metric("num_requests_running") > 0)
        job[0].terminate()
        server.wait_for_log("draining 1 open")
        job[0].send_signal(last)
        assert server.wait() != 0
        wait_for(lambda: not any(map(alive, job)))


def test_a_signal_before_the_ranks_have_started_is_not_lost(tiny_model):
    def is_mpirun(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.name() in ("mpirun", "prterun")

    command = [*MULTI_NODE, PROGRAM, "serve", tiny_model, "--port", "0"]
    with psutil.Popen(command, stderr=subprocess.DEVNULL) as script:
        try:
            wait_for(lambda: any(map(is_mpirun, script.children())))
            script.terminate()
            wait_for(lambda: not alive(script))
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                script.kill()


def test_multi_node_gives_a_servers_status(tmp_path):
    result = run("multi-node", "localhost:2", PROGRAM, "serve", tmp_path / "absent", "--port", 0)
    assert result.returncode == 2
    assert "cannot open the model folder" in result.stderr


def test_multi_node_passes_keys_on_by_name_alone(tmp_path):
    """Ranks on this host inherit everything, so only mpirun's flags show what other hosts get."""
    (tmp_path / "mpirun").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "mpirun").chmod(0o755)
    keys = ["LOCKSTEP_API_KEY", "VLLM_API_KEY", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", **dict.fromkeys([*keys, "OTHER"], "secret")}
    flags = subprocess.check_output([*MULTI_NODE, PROGRAM, "serve"], env=env, text=True)
    assert set(re.findall(r"-x (\S+)", flags)) == set(keys)
    assert "secret" not in flags


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["multi-node"], "HOST:RANKS"),
        (["multi-node", "localhost", PROGRAM], "node1:4"),
        (["multi-node", "localhost:2", "absent-program"], "no program 'absent-program'"),
        (["serve.sbatch"], "usage: sbatch"),
    ],
)
def test_bad_usage(arguments, words):
    result = run(*arguments)
    assert result.returncode == 2
    assert words in result.stderr
