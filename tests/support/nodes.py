"""Jobs without MPI, whose nodes are commands on this machine."""

import contextlib
import os
import random
import socket
import subprocess

from tests.support.program import command
from tests.support.server import PATIENCE

OVER_TCP = {"LOCKSTEP_SHARED_MEMORY": "0"}


def free_port():
    """Below those that the kernel hands out, so that nothing takes it before the job does."""
    while True:
        port = random.SystemRandom().randrange(10_000, 29_000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def place(node, nodes, port):
    return ("--nnodes", nodes, "--node-rank", node, "--master-port", port)


class Node(subprocess.Popen):
    """One command, for a `with` block. Its end is that of its other ranks too."""

    def __init__(self, *words, env=None, wrapper=()):
        super().__init__(
            [*wrapper, *command(*words)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            env=os.environ | {name: str(value) for name, value in (env or {}).items()},
        )

    def __exit__(self, *error):
        self.kill()
        super().__exit__(*error)

    def finish(self, status=0):
        """Its output and its log."""
        output, log = self.communicate(timeout=PATIENCE)
        assert self.returncode == status, (self.returncode, log)
        return output, log
