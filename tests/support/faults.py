"""Ways to make a job's own rank go wrong, and to see what it leaves behind."""

import contextlib
import ctypes
import os
import threading
from pathlib import Path

import pytest

TRANSPORTS = {"shared memory": {}, "MPI": {"LOCKSTEP_SHARED_MEMORY": "0"}}

PTRACE_SEIZE, PTRACE_INTERRUPT = 0x4206, 0x4207
WAIT_FOR_THREADS = 0x40000000


def hang(process, name=None):
    """Stops one thread for good, by default the first, while the rest of the process runs."""
    tasks = Path(f"/proc/{process.pid}/task").iterdir()
    named = [int(task.name) for task in tasks if (task / "comm").read_text() == f"{name}\n"]
    thread = min(named) if name else process.pid
    libc = ctypes.CDLL(None, use_errno=True)
    for request in (PTRACE_SEIZE, PTRACE_INTERRUPT):
        if libc.ptrace(request, thread, None, None) != 0:
            pytest.skip(f"ptrace is not allowed here: {os.strerror(ctypes.get_errno())}")

    def reap():  # A process cannot end until its tracer has seen the thread do so.
        with contextlib.suppress(ChildProcessError):
            while os.WIFSTOPPED(os.waitpid(thread, WAIT_FOR_THREADS)[1]):
                pass

    threading.Thread(target=reap, daemon=True).start()


def shared_files(*processes):
    """The files in /dev/shm that the processes have mapped, whether or not they still exist."""
    maps = "".join(Path(f"/proc/{process.pid}/maps").read_text() for process in processes)
    return {Path(word) for word in maps.split() if word.startswith("/dev/shm/")}
