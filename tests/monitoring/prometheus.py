"""Runs Prometheus on loopback, and its checker."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import urllib.parse
import urllib.request

import pytest

from tests.support.program import ROOT, USER_CACHE
from tests.support.server import PATIENCE, wait_for

SHIPPED = ROOT / "monitoring"


def installed(program):
    path = f"{os.environ['PATH']}:{USER_CACHE}/packages/usr/bin"  # See tests/packages.txt.
    return shutil.which(program, path=path) or pytest.skip(f"{program} is not installed")


def promtool(*args, stdin=""):
    command = [installed("promtool"), *args]
    result = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 0, result.stdout + result.stderr


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
        return reply.read().decode()


class Prometheus:
    def __init__(self, address):
        self.address = address

    def api(self, path, **params):
        url = f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(params)}"
        return json.loads(get(url))["data"]

    def query(self, expression):
        """The value of each series in the result."""
        return [float(row["value"][1]) for row in self.api("query", query=expression)["result"]]


@contextlib.contextmanager
def prometheus(folder, port):
    """Starts with the shipped config and rules. Only the port and the intervals differ."""
    config, targets = re.subn(r":8000\b", f":{port}", (SHIPPED / "prometheus.yml").read_text())
    assert targets == 1
    (folder / "prometheus.yml").write_text(re.sub(r"(_interval): \w+", r"\1: 1s", config))
    shutil.copy(SHIPPED / "alerts.yml", folder)

    log = folder / "log"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command = [installed("prometheus"), *flags, "--web.listen-address=127.0.0.1:0"]
    with log.open("w") as sink, subprocess.Popen(command, cwd=folder, stderr=sink) as process:
        try:
            wait_for(lambda: "Server is ready" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            address = wait_for(lambda: re.search(r'"Listening on" address=(\S+)', log.read_text()))
            yield Prometheus(address[1])
        finally:
            process.kill()
