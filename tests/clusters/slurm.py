"""launch/serve.sbatch, on the cluster that tests/slurm-check starts."""

import os
import re
import socket
import subprocess
import time
from pathlib import Path

import pytest

from tests.clusters.processes import ranks, running
from tests.launch.server.bodies import COMPLETIONS, ENDLESS, EXACT
from tests.support.program import PROGRAM, ROOT, batch
from tests.support.server import PATIENCE, Response, http_bytes, wait_for

BODY = {"prompt": [5, 6, 7], "max_tokens": 100, **EXACT}


def output(*command, **options):
    return subprocess.check_output(list(map(str, command)), text=True, **options)


def send(data):
    connection = socket.create_connection(("127.0.0.1", 8000), PATIENCE)
    connection.sendall(data)
    return connection


class Job:
    def __init__(self, model, log):
        # With three minutes, the script's signal comes within the first.
        flags = ["--parsable", "--time=3", "--output", log]
        script = [ROOT / "launch" / "serve.sbatch", model, "--step-timeout", 5]
        self.id = output("sbatch", *flags, *script, env=os.environ | {"LOCKSTEP": PROGRAM}).strip()
        self._log = log

    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def end(self):
        """Its state and exit code, once it has ended."""
        wait_for(lambda: self.id not in output("squeue", "--noheader", "--format=%i").split())
        assert running("lockstep") == []
        assert list(Path("/dev/shm").iterdir()) == []
        fields = dict(re.findall(r"(\w+)=(\S*)", output("scontrol", "show", "job", self.id)))
        return fields["JobState"], fields["ExitCode"]


@pytest.fixture
def job(tiny_model, tmp_path):
    job = Job(tiny_model, tmp_path / "log")
    try:
        wait_for(lambda: "serving" in job.log())
        assert "on 2 ranks" in job.log()
        yield job
    finally:
        print(job.log())
        subprocess.run(["scancel", "--quiet", job.id], check=False)


def test_it_drains_before_its_time_limit(job, tiny_model):
    # A request counts from its header, so this one is open until the test has sent all of it.
    upload = iter(http_bytes("POST", COMPLETIONS, BODY | {"user": "x" * 10000}))
    with send(bytes(next(upload) for _ in range(200))) as connection:

        def draining():
            connection.sendall(bytes([next(upload)]))
            return "draining 1 open" in job.log()

        wait_for(draining)
        with send(http_bytes("GET", "/health")) as probe:
            assert Response(probe).json()["error"]["code"] == "draining"
        connection.sendall(bytes(upload))
        reply = Response(connection).json()
    assert job.end() == ("COMPLETED", "0:0")
    assert reply["choices"] == batch(tiny_model, [BODY])[0]["choices"]


@pytest.mark.parametrize(("flags", "state"), [(["--signal=USR1"], "COMPLETED"), ([], "CANCELLED")])
def test_scancel_drains_it_sooner(job, flags, state):
    upload = http_bytes("POST", COMPLETIONS, BODY, {"Expect": "100-continue"})
    with send(upload[:-5]) as connection:
        assert b"100 Continue" in connection.recv(100)
        output("scancel", *flags, job.id)
        wait_for(lambda: "draining 1 open" in job.log())
        time.sleep(3)  # In which a launcher that does not wait would kill the ranks.
        connection.sendall(upload[-5:])
        assert Response(connection).json()["usage"]["completion_tokens"] == BODY["max_tokens"]
    assert job.end()[0] == state


def test_a_stopped_rank_fails_it(job):
    with send(http_bytes("POST", COMPLETIONS, ENDLESS | {"stream": True})) as connection:
        events = Response(connection).events()
        next(events)
        ranks()[1].suspend()
        assert "rank 1 gives no sign of life" in list(events)[-1]["error"]["message"]
    assert job.end()[0] == "FAILED"
