"""Runs `lockstep serve` on a free loopback port, and talks to it."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import threading
import time

import psutil

from tests.support.program import command

PATIENCE = 120  # Seconds. Nothing should take this long, even on a loaded machine.


def wait_for(condition, timeout=PATIENCE):
    """Polls until `condition()` is true, and gives its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {timeout} s"
        time.sleep(0.02)
    return value


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def ranks_under(launcher):
    """The processes of an MPI job, in rank order. MPICH has a proxy between them and `mpiexec`."""
    ranks = {}
    for process in launcher.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            variables = process.environ()
            if rank := variables.get("PMIX_RANK") or variables.get("PMI_RANK"):
                ranks.setdefault(int(rank), process)  # Parents come before their children.
    return [ranks[rank] for rank in sorted(ranks)]


def http_bytes(method, path, body=None, headers=None):
    """A request as it goes on the wire. A body that is not bytes is sent as JSON."""
    if not isinstance(body, bytes):
        body = b"" if body is None else json.dumps(body).encode()
    fields = {"Host": "localhost", "Content-Length": len(body), **(headers or {})}
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"{method} {path} HTTP/1.1\r\n{lines}\r\n".encode() + body


class Response(http.client.HTTPResponse):
    """A reply whose head has been read from a socket."""

    def __init__(self, connection):
        super().__init__(connection)
        self.begin()

    def json(self):
        return json.loads(self.read(), parse_constant=_refuse_constant)

    def events(self):
        """The JSON of each server-sent event. The stream must end with [DONE]."""
        while (line := self.readline()) != b"data: [DONE]\n":
            assert line.startswith(b"data: "), line
            assert self.readline() == b"\n"
            yield json.loads(line[6:].decode(), parse_constant=_refuse_constant)
        assert self.read() == b"\n"


def _refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


class Server:
    """A serving job, for a `with` block: 2 ranks under mpirun, or one process if `processes=0`.

    With `ready=False` the block begins once the port is bound, while the model may be loading.
    """

    def __init__(
        self, model, *flags, processes=2, threads=1, env=None, ready=True, wrapper=(), words=()
    ):
        flags = ("--port", 0, *(("--threads", threads) if threads else ()), *flags)
        self.process = subprocess.Popen(
            [*wrapper, *command(*(words or ("serve", model)), *flags, processes=processes)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            env={**os.environ, **(env or {})},
        )
        self.ranks = []  # Processes, in rank order.
        self._launched, self._ready, self._lines = processes > 0, ready, []
        self._reader = threading.Thread(target=self._lines.extend, args=[self.process.stderr])
        self._reader.start()

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            self.url, port = self.wait_for_log(r"listening on (https?://\S+:(\d+))").groups()
            self.port = int(port)
            self.ranks = self._find_ranks()
            if self._ready:
                self.wait_for_log(r"serving .* at http")
            undo.pop_all()
        return self

    def __exit__(self, *_):
        self.close()

    def _find_ranks(self):
        parent = psutil.Process(self.process.pid)
        return ranks_under(parent) if self._launched else [parent]

    def close(self):
        if self.ranks and alive(self.ranks[0]):
            self.ranks[0].terminate()  # Quicker than through mpirun, which first waits a second.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(10)
        self.process.terminate()
        for rank in filter(alive, self.ranks):
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.kill()
        self.wait()
        self.process.stderr.close()

    def wait(self):
        """The job's exit status, once it has ended."""
        status = self.process.wait(PATIENCE)
        self._reader.join(PATIENCE)
        return status

    @property
    def log(self):
        return "".join(self._lines)

    def wait_for_log(self, pattern):
        def search():
            ended = not self._reader.is_alive()
            found = re.search(pattern, self.log)
            assert found or not ended, f"the job ended without logging {pattern!r}:\n{self.log}"
            return found

        return wait_for(search)

    def client(self, api_key="unused"):
        """The official client."""
        import openai

        url = f"{self.url}/v1"
        return openai.OpenAI(base_url=url, api_key=api_key, max_retries=0, timeout=PATIENCE)

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), PATIENCE)

    def send(self, path, body=None, headers=None):
        """Sends a request, a POST if it has a body, and gives the socket without reading."""
        connection = self.connect()
        connection.sendall(http_bytes("GET" if body is None else "POST", path, body, headers))
        return connection

    def request(self, path, body=None, headers=None):
        """A `Response`. Closing it, or reading it all, closes the connection."""
        with self.send(path, body, headers) as connection:
            return Response(connection)

    def json(self, path, body=None, headers=None, status=200):
        response = self.request(path, body, headers)
        reply = response.json()
        assert response.status == status, (response.status, reply)
        return reply

    def complete(self, **body):
        return self.json("/v1/chat/completions" if "messages" in body else "/v1/completions", body)

    def metric(self, name, **labels):
        """The sum of the samples of `lockstep_NAME` that have these labels."""
        text = self.request("/metrics").read().decode()
        samples = re.findall(rf"^lockstep_{name}(\{{.*\}}) (\S+)$", text, re.MULTILINE)
        wanted = [f'{key}="{value}"' for key, value in labels.items()]
        values = [float(value) for have, value in samples if all(w in have for w in wanted)]
        assert values, f"there is no metric {name} {labels}"
        return sum(values)
